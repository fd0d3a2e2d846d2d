#include "model.h"

#include <algorithm>
#include <set>

#include "pack.h"
#include "ranking.h"

namespace forerun {
namespace {

// Keeps sums of slots and positions far from overflow.
constexpr int kMaxContext = 1 << 24;

// Groups of logits that each row puts on the shortlist. Eight missed a near tie for the best.
constexpr int kShortlistGroups = 16;

int stream_count(const Weights& weights) {
  return weights.final_gate.up.outputs / weights.lm_head.inputs;
}

// The maximum of a group, found by repeated halving, which compilers vectorise.
float group_max(const float* group) {
  float some[kLanes];
  for (int i = 0; i < kLanes; ++i) some[i] = std::max(group[i], group[i + kLanes]);
  for (int width = kLanes / 2; width > 0; width /= 2) {
    for (int i = 0; i < width; ++i) some[i] = std::max(some[i], some[i + width]);
  }
  return some[0];
}

}  // namespace

Model::Model(Weights weights, int context, uint8_t* kv_memory, size_t kv_bytes,
             const Kernels& kernels, Pool& pool)
    : weights_(std::move(weights)),
      context_(context),
      kv_(KvMemory(kv_memory, kv_bytes, page_bytes(weights_.layers))),
      pages_(kv_->pages()),
      work_(weights_.lm_head.inputs, stream_count(weights_), weights_.epsilon, kernels, pool) {
  require(context > 0 && context <= kMaxContext, "the context must be from 1 to 16777216");
  build();
  for (const Stateful* owner : state_owners_) shapes_.push_back(owner->state_shape());
  if (shapes_ == std::vector<StateShape>(shapes_.size())) shapes_.clear();
}

Model::Model(Weights weights, const Model& lender, const Kernels& kernels, Pool& pool)
    : weights_(std::move(weights)),
      context_(lender.context_),
      pages_(lender.pages_),
      kv_locations_(lender.kv_locations_),
      shapes_(lender.shapes_),
      work_(weights_.lm_head.inputs, stream_count(weights_), weights_.epsilon, kernels, pool) {
  build();
}

void Model::build() {
  const Intake& intake = weights_.intake;
  require(work_.fits_input(weights_.final_norm) &&
              (intake.matrix.outputs ? sized(intake.matrix, hidden(), 2 * hidden_state_width())
                                     : hidden_state_width() == hidden()),
          "the output weights do not match the embedding");
  require(absent_or_sized(intake.embedding_norm, hidden_state_width()) &&
              absent_or_sized(intake.hidden_state_norm, hidden_state_width()),
          "a drafter's first norms have the wrong size");
  if (intake.matrix.outputs) {
    intake_scratch_ = &work_.buffer("halves", hidden_state_width());
    intake_inputs_ = &work_.buffer("taken in", 2 * hidden_state_width());
  }
  if (weights_.layer_embeddings.table.outputs) {
    layer_embeddings_.emplace(weights_.layer_embeddings, weights_.embedding.outputs, work_);
  }
  if (weights_.rough_lm_head.outputs) {
    require(sized(weights_.rough_lm_head, outputs(), hidden()), "the rough head has another shape");
    peaks_ = &work_.buffer("peaks", output_groups(weights_.lm_head));
  }
  require(!weights_.layers.empty(), "a model needs a layer");
  if (weights_.final_gate.up.outputs) {
    require(kv_ && !intake.matrix.outputs, "a drafter cannot have streams");
    final_gate_.emplace(weights_.final_gate, work_);
  }
  state_owners_.resize(weights_.layers.size());
  for (const LayerWeights& weights : weights_.layers) {
    const LayerSetup setup = {work_, kv_ ? &*kv_ : nullptr, kv_locations_, layers()};
    const Layer& layer = layers_.emplace_back(weights, setup, int(state_owners_.size()));
    state_owners_[setup.layer] = layer.mixer.get();
    if (layer.ngrams) state_owners_.push_back(layer.ngrams.get());
    if (layer.mixer->writes_cache() || layer.ngrams) last_caching_layer_ = setup.layer;
  }
}

void Model::settle(RecurrentState& state, int back) {
  const auto reservation = work_.pool.reserve();
  require(kv_ && state.shapes() == shapes_, "the state is another model's");
  state.rewind(back);
  for (size_t index = 0; index < shapes_.size(); ++index) {
    state_owners_[index]->settle(state.layer(int(index)));
  }
}

void Model::check_states(const Batch& batch) const {
  std::set<const RecurrentState*> seen;
  for (const Segment& segment : batch.segments) {
    const RecurrentState* state = segment.state;
    require(shapes_.empty() ? !state : state && state->shapes() == shapes_,
            "a sequence's state is missing, or another model's");
    require(!state || (state->length() == segment.start && seen.insert(state).second),
            "a state is not that of its sequence");
  }
}

void Model::forward(const Batch& batch, float* logits, const std::function<void()>& between_layers,
                    const DraftHeadIo& io) {
  const auto reservation = work_.pool.reserve();
  check_states(batch);
  const bool writes_states = kv_ && !shapes_.empty();
  for (const Segment& segment : batch.segments) {
    if (writes_states) segment.state->begin(segment.parents, segment.cached);
  }
  work_.begin(batch, io.hidden_states);
  weights_.intake.matrix.outputs ? embed_with_hidden_states() : embed();
  if (layer_embeddings_) layer_embeddings_->compute();

  const auto is_final = [&](int tap) { return tap >= layers(); };
  const bool all_rows = !io.hidden_states && std::any_of(io.taps.begin(), io.taps.end(), is_final);
  if (run_layers(between_layers, io, all_rows)) {
    tap(io, layers() + 1, work_.residual);
    prepare_lm_head();
    tap(io, layers(), weights_.taps_final_norm ? work_.normalised : work_.residual);
    if (size_t(work_.rows) > batch.output_rows.size()) {
      work_.keep_output_rows(nullptr);
      prepare_lm_head();
    }
    if (work_.rows) compute_logits(logits, io.scored_groups);
  }
  for (const Segment& segment : batch.segments) {
    if (writes_states) segment.state->finish(segment.parents);
  }
}

bool Model::run_layers(const std::function<void()>& between_layers, const DraftHeadIo& io,
                       bool all_rows) {
  int last_needed = last_caching_layer_;
  for (int tap : io.taps) last_needed = larger(last_needed, smaller(tap, layers() - 1));
  for (int index = 0; index < layers(); ++index) {
    Mixer& mixer = *layers_[index].mixer;
    tap(io, index, work_.residual);
    layers_[index].store();
    work_.hidden_states = nullptr;  // only the first layer reads them
    if (index >= last_needed && !all_rows && work_.batch->output_rows.empty()) return false;
    RowBuffer& mixed = mixer.mix();
    if (index == layers() - 1 && !all_rows) work_.keep_output_rows(&mixed);
    layers_[index].finish();
    between_layers();
  }
  return true;
}

void Model::prepare_lm_head() {
  if (final_gate_) final_gate_->read();
  work_.normalise(weights_.final_norm, {&weights_.lm_head, &weights_.rough_lm_head});
}

void Model::compute_logits(float* logits, const std::vector<int>& scored_groups) {
  const bool shortlists = peaks_ && scored_groups.empty();
  if (shortlists) build_shortlist(logits);
  const std::vector<int>& groups = shortlists ? shortlist_ : scored_groups;
  work_.pool.run(
      groups.empty() ? output_groups(weights_.lm_head) : int(groups.size()), [&](int task, int) {
        compute_logit_group(weights_.lm_head, groups.empty() ? task : groups[task], logits);
      });
}

void Model::compute_logit_group(const Matrix& lm_head, int group, float* logits) {
  const size_t stride = padded(outputs());
  work_.inputs.multiply(lm_head, group, logits, stride);
  for (int row = 0; row < work_.rows && weights_.logit_cap; ++row) {
    work_.kernels.soft_cap(logits + row * stride + group * kGroup, kGroup, weights_.logit_cap);
  }
}

void Model::build_shortlist(float* logits) {
  const int groups = output_groups(weights_.lm_head);
  work_.pool.run(groups, [&](int group, int) {
    compute_logit_group(weights_.rough_lm_head, group, logits);
    for (int row = 0; row < work_.rows; ++row) {
      (*peaks_)[row][group] = group_max(logits + size_t(row) * padded(outputs()) + group * kGroup);
    }
  });
  shortlist_.clear();
  for (int row = 0; row < work_.rows; ++row) {
    for (const Ranked& best : top_k((*peaks_)[row], groups, kShortlistGroups, std::nullopt)) {
      shortlist_.push_back(best.token);
    }
  }
  std::sort(shortlist_.begin(), shortlist_.end());
  shortlist_.erase(std::unique(shortlist_.begin(), shortlist_.end()), shortlist_.end());
}

void Model::store_context(const Batch& batch, const float* hidden_states) {
  const auto reservation = work_.pool.reserve();
  work_.begin(batch, nullptr);
  work_.pool.run(work_.rows, [&](int row, int) {
    std::copy_n(hidden_states + size_t(row) * hidden(), hidden(), work_.normalised[row]);
    work_.set_angles(row);
  });
  for (Layer& layer : layers_) layer.mixer->store_context();
}

void Model::move(const std::vector<int>& pages, const std::vector<int>& sources, int first) {
  const auto reservation = work_.pool.reserve();
  require(bool(kv_), "this model has no KV of its own");
  kv_->check_move(pages, sources, first);
  // A slot's key is spread over many cache lines, so moves wait on memory and gain from threads.
  work_.pool.run(layers(),
                 [&](int layer, int) { layers_[layer].mixer->move(pages, sources, first); });
}

void Model::look_up(int row, float* values) {
  std::fill_n(values, padded(hidden_state_width()), 0.0f);
  unpack_row(weights_.embedding, work_.batch->rows[row].token, values);
  for (int i = 0; i < hidden_state_width(); ++i) values[i] *= weights_.embedding_scale;
  work_.set_angles(row);
}

void Model::embed() {
  work_.pool.run(work_.rows, [&](int row, int) {
    look_up(row, work_.residual[row]);
    for (int first = 0; first < work_.stream_width(); first += hidden()) {
      std::copy_n(work_.residual[row], hidden(), work_.streams_of(row) + first);
    }
  });
}

void Model::embed_with_hidden_states() {
  require(work_.hidden_states, "a head needs a state for each row");
  const Intake& intake = weights_.intake;
  const int size = hidden_state_width();
  work_.inputs.reset(work_.rows, {&intake.matrix});
  work_.pool.run(work_.rows, [&](int row, int) {
    float *half = (*intake_scratch_)[row], *both = (*intake_inputs_)[row];
    const auto put = [&](const Norm& norm, float* out) {
      norm.empty() ? void(std::copy_n(half, size, out)) : work_.apply_norm(norm, half, out);
    };
    look_up(row, half);
    put(intake.embedding_norm, both);
    std::copy_n(work_.hidden_states + size_t(row) * size, size, half);
    put(intake.hidden_state_norm, both + size);
    work_.inputs.set_row(row, both);
  });
  work_.project({{intake.matrix, work_.residual}});
  work_.hidden_states = nullptr;
}

void Model::tap(const DraftHeadIo& io, int layer, RowBuffer& values) const {
  for (size_t tap = 0; tap < io.taps.size(); ++tap) {
    for (int row = 0; row < work_.rows && io.taps[tap] == layer; ++row) {
      const size_t index = work_.origin(row) * io.taps.size() + tap;
      std::copy_n(values[row], work_.hidden, io.tapped + index * padded(work_.hidden));
    }
  }
}

}  // namespace forerun
