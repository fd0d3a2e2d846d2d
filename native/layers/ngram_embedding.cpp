#include "ngram_embedding.h"

#include <cmath>
#include <numeric>

#include "../pack.h"

#include "../elementary.h"

namespace forerun {
namespace {

constexpr size_t kMaxNgramLength = 16;

const NgramWeights& checked(const NgramWeights& weights, const Workspace& work) {
  const std::vector<int>& sizes = weights.hashing.sizes;
  const size_t max_length = weights.hashing.multipliers.size();
  require(max_length >= 2 && max_length <= kMaxNgramLength && !sizes.empty() &&
              sizes.size() % (max_length - 1) == 0 &&
              *std::min_element(sizes.begin(), sizes.end()) > 0 &&
              std::accumulate(sizes.begin(), sizes.end(), int64_t(0)) <= weights.table.outputs,
          "the hashing of n-grams does not fit their table");
  const int width = work.stream_width(), inputs = weights.key.inputs;
  require(width && sizes.size() * weights.table.inputs == size_t(inputs) &&
              sized(weights.key, width, inputs) && sized(weights.value, work.hidden, inputs) &&
              sized(weights.key_norm, width) && sized(weights.query_norm, width) &&
              sized(weights.convolution_norm, width),
          "the weights for n-grams have the wrong shape");
  return weights;
}

}  // namespace

NgramEmbedding::NgramEmbedding(const NgramWeights& weights, Workspace& work, int state_index)
    : weights_(checked(weights, work)),
      work_(work),
      state_index_(state_index),
      max_length_(int(weights.hashing.multipliers.size())),
      convolution_(weights.taps, work.stream_width(), max_length_),
      ones_(work.stream_width(), 1),
      embeddings_(work.buffer("n-grams", weights.key.inputs)),
      keys_(work.buffer("n-gram keys", work.stream_width())),
      values_(work.buffer("n-gram values", work.hidden)),
      normed_(work.buffer("normed streams", work.stream_width())),
      spare_(work.buffer("stream gates", work.stream_width())) {}

StateShape NgramEmbedding::state_shape() const {
  return {work_.stream_width() + 1, larger(convolution_.lookback(), max_length_ - 1)};
}

void NgramEmbedding::add_to_streams() {
  const int width = work_.stream_width();
  const std::vector<Row>& rows = work_.batch->rows;
  for (const Segment& segment : work_.batch->segments) settle(segment.state->layer(state_index_));
  for (const Row& row : rows) history_of(row).row(row.node())[width] = float(row.token + 1);
  work_.pool.run(work_.rows, [&](int row, int) { look_up(rows[row], embeddings_[row]); });
  work_.prepare(embeddings_, {&weights_.key, &weights_.value});
  work_.project({{weights_.key, keys_}, {weights_.value, values_}});
  work_.pool.run(work_.rows, [&](int row, int) { gate(row); });
  work_.pool.run(work_.rows, [&](int row_index, int) {
    const Row& row = rows[row_index];
    convolution_.apply(history_of(row), row.parents, row.node(), 0, width, spare_[row_index]);
    work_.kernels.activate({Activation::Kind::silu}, spare_[row_index], ones_.data(), width);
    add_scaled(spare_[row_index], 1, width, work_.streams_of(row_index));
  });
}

void NgramEmbedding::look_up(const Row& row, float* out) const {
  const auto& [multipliers, sizes, boundary] = weights_.hashing;
  const int heads = int(sizes.size()) / (max_length_ - 1);
  uint64_t hash = row.token * multipliers[0];
  bool ended = false;
  for (int back = 1, node = row.node(), head = 0, offset = 0; back < max_length_; ++back) {
    node = TokenHistory::parent_of(node, row.parents);
    const int token = int(history_of(row).row(node)[work_.stream_width()]) - 1;
    ended = ended || token < 0 || token == boundary;
    hash ^= uint64_t(ended ? boundary : token) * multipliers[back];
    for (; head < back * heads; offset += sizes[head++]) {
      unpack_row(weights_.table, offset + int(hash % sizes[head]),
                 out + head * weights_.table.inputs);
    }
  }
}

// Adds the value to each stream, gated by how well the stream matches its key.
void NgramEmbedding::gate(int row_index) {
  const int hidden = work_.hidden, width = work_.stream_width();
  float *streams = work_.streams_of(row_index), *queries = normed_[row_index],
        *keys = spare_[row_index];
  float* gated = keys_[row_index];
  work_.norm_streams(weights_.query_norm, streams, queries);
  work_.norm_streams(weights_.key_norm, keys_[row_index], keys);
  for (int first = 0; first < width; first += hidden) {
    const float score =
        std::inner_product(keys + first, keys + first + hidden, queries + first, 0.0f) /
        std::sqrt(float(hidden));
    const float root = std::copysign(std::sqrt(std::max(std::abs(score), 1e-6f)), score);
    const float share = 1 / (1 + portable_exp(-root));
    for (int i = 0; i < hidden; ++i) gated[first + i] = share * values_[row_index][i];
  }
  add_scaled(gated, 1, width, streams);
  const Row& row = work_.batch->rows[row_index];
  work_.norm_streams(weights_.convolution_norm, gated, history_of(row).row(row.node()));
}

}  // namespace forerun
