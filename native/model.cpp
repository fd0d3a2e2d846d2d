#include "model.h"

#include <algorithm>

#include "pack.h"
#include "require.h"

namespace forerun {
namespace {

// Keeps sums of slots and positions far from overflow.
constexpr int kMaxContext = 1 << 24;

}  // namespace

Model::Model(Weights weights, int context, uint8_t* kv_memory, size_t kv_bytes,
             const Kernels& kernels, Pool& pool)
    : weights_(std::move(weights)),
      context_(context),
      kv_(kv_memory, kv_bytes, page_bytes(weights_.layers)),
      work_(weights_.embedding.inputs, weights_.epsilon, kernels, pool) {
  require(context > 0 && context <= kMaxContext, "the context must be from 1 to 16777216");
  require(weights_.head.inputs == hidden() && int(weights_.final_norm.size()) == hidden(),
          "the output weights do not match the embedding");
  for (const LayerWeights& layer : weights_.layers) layers_.emplace_back(layer, work_, kv_);
}

void Model::forward(const Batch& batch, float* logits, const std::function<void()>& between_layers,
                    const Hidden& hidden) {
  const auto reservation = work_.pool.reserve();
  work_.begin(batch, hidden.states);
  embed();
  for (int index = 0; index < layers(); ++index) {
    Mixer& mixer = *layers_[index].mixer;
    const bool last = index == layers() - 1;
    for (int row = 0; row < work_.rows; ++row) tap(hidden, index, row, work_.residual[row]);
    mixer.store();
    work_.states = nullptr;  // the first layer has taken them in
    if (last && batch.output_rows.empty()) return;
    Rows& mixed = mixer.mix();
    if (last) work_.keep_output_rows(mixed);
    mixer.project();
    layers_[index].feed_forward->forward();
    between_layers();
  }
  work_.normalise(weights_.final_norm, {&weights_.head});
  Rows& finals = weights_.taps_final_norm ? work_.normalised : work_.residual;
  for (int row = 0; row < work_.rows; ++row) {
    tap(hidden, layers(), batch.output_rows[row], finals[row]);
  }
  const std::vector<int>& scored = hidden.scored;
  const int groups = scored.empty() ? output_groups(weights_.head) : int(scored.size());
  work_.pool.run(groups, [&](int task, int) {
    const int group = scored.empty() ? task : scored[task];
    work_.inputs.multiply(weights_.head, group, logits, padded(outputs()));
  });
}

void Model::store_context(const Batch& batch, const float* states) {
  const auto reservation = work_.pool.reserve();
  work_.begin(batch, nullptr);
  work_.pool.run(work_.rows, [&](int row, int) {
    std::copy_n(states + size_t(row) * hidden(), hidden(), work_.normalised[row]);
    work_.set_angles(row);
  });
  for (Layer& layer : layers_) layer.mixer->store_context();
}

void Model::move(const std::vector<int>& pages, const std::vector<int>& sources, int first) {
  const auto reservation = work_.pool.reserve();
  kv_.check_move(pages, sources, first);
  for (Layer& layer : layers_) layer.mixer->move(pages, sources, first);
}

void Model::embed() {
  work_.pool.run(work_.rows, [&](int row, int) {
    float* values = work_.residual[row];
    std::fill_n(values, padded(hidden()), 0.0f);
    unpack_row(weights_.embedding, work_.batch->rows[row].token, values);
    for (int i = 0; i < hidden(); ++i) values[i] *= weights_.embedding_scale;
    work_.set_angles(row);
  });
}

void Model::tap(const Hidden& hidden, int layer, int row, const float* values) const {
  for (size_t tap = 0; tap < hidden.taps.size(); ++tap) {
    if (hidden.taps[tap] != layer) continue;
    const size_t place = row * hidden.taps.size() + tap;
    std::copy_n(values, work_.hidden, hidden.tapped + place * padded(work_.hidden));
  }
}

}  // namespace forerun
