// A whole model, for Python.
#pragma once

#include <chrono>
#include <tuple>

#include "../model.h"
#include "owned_sublayers.h"

namespace forerun {
namespace {

constexpr size_t kMaxTaps = 64;

using OwnedLayer = std::tuple<OwnedMixer, std::vector<OwnedFeedForward>, float>;
// Each layer's stream gates and n-gram embedding, and then the final gate.
using OwnedStreams =
    std::pair<std::vector<std::pair<std::vector<OwnedGate>, std::optional<OwnedNgrams>>>,
              OwnedGate>;
using SegmentFields =
    std::tuple<std::vector<int>, std::vector<int>, std::vector<int>, int, int, int>;

// Lets Ctrl-C end a long pass. Short passes never touch the GIL.
class SignalCheck {
 public:
  void operator()() {
    if (Clock::now() < next_) return;
    const nb::gil_scoped_acquire acquire;
    if (PyErr_CheckSignals()) throw nb::python_error();
    next_ = Clock::now() + kInterval;
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr auto kInterval = std::chrono::milliseconds(250);
  Clock::time_point next_ = Clock::now() + kInterval;
};

// All of a model's weights. `matrices` and `vectors` hold the tensors that belong to no layer.
struct OwnedWeights {
  OwnedWeights(const Matrices& matrices, const Vectors& vectors,
               const std::vector<OwnedLayer>& layers, float epsilon, float embedding_scale,
               bool taps_final_norm, float logit_cap, const std::optional<OwnedStreams>& streams)
      : matrices(matrices), layers(layers), streams(streams) {
    const Roles roles = {matrices, vectors};
    view = {roles.matrix("embedding"),
            {},
            roles.values("final_norm"),
            roles.matrix("head"),
            epsilon,
            embedding_scale,
            taps_final_norm,
            logit_cap,
            {roles.optional("layer_table"), roles.optional("layer_table_projection"),
             roles.values("layer_table_norm")},
            {roles.optional("intake"), roles.values("intake_embedding_norm"),
             roles.values("intake_state_norm")}};
    for (const auto& [mixer, feed_forwards, scale] : layers) {
      LayerWeights& layer = view.layers.emplace_back(LayerWeights{mixer.weights, {}, scale});
      for (const OwnedFeedForward& sublayer : feed_forwards)
        layer.feed_forwards.push_back(sublayer.weights);
    }
    view.rough_lm_head = roles.optional("rough_head");
    if (streams) add_streams(*streams);
  }

  void add_streams(const OwnedStreams& given) {
    require(given.first.size() == view.layers.size(), "each layer needs its gates");
    view.final_gate = given.second.weights;
    for (size_t index = 0; index < view.layers.size(); ++index) {
      const auto& [gates, ngrams] = given.first[index];
      for (const OwnedGate& gate : gates) view.layers[index].gates.push_back(gate.weights);
      if (ngrams) view.layers[index].ngrams = ngrams->weights;
    }
  }

  Weights view;
  Matrices matrices;
  std::vector<OwnedLayer> layers;
  std::optional<OwnedStreams> streams;
};

// A Model that keeps its weights and KV memory alive.
class OwnedModel {
 public:
  OwnedModel(const OwnedWeights& weights, int context, Array<uint8_t, 1> kv_memory,
             const std::string& kernels, Pool& pool)
      : weights_(weights),
        kv_memory_(kv_memory),
        model_(weights.view, context, kv_memory.data(), kv_memory.size(), kernels_named(kernels),
               pool) {}

  OwnedModel(const OwnedWeights& weights, const OwnedModel& lender, const std::string& kernels,
             Pool& pool)
      : weights_(weights),
        kv_memory_(lender.kv_memory_),
        model_(weights.view, lender.model_, kernels_named(kernels), pool) {}

  RecurrentState new_state(int length) const {
    return RecurrentState(model_.state_shapes(), length);
  }

  RecurrentState snapshot(const RecurrentState& state, int back) {
    const nb::gil_scoped_release release;
    RecurrentState copy = state;
    model_.settle(copy, back);
    return copy;
  }

  void settle(RecurrentState& state) {
    const nb::gil_scoped_release release;
    model_.settle(state, 0);
  }

  // Returns the logits, and a hidden state for each row of the pass and each tap.
  std::pair<FloatTable, FloatTable> forward(std::vector<SegmentFields> fields,
                                            const std::vector<int>& taps,
                                            std::optional<Array<const float, 2>> hidden_states,
                                            const std::vector<int>& scored_groups,
                                            const std::vector<RecurrentState*>& recurrent_states) {
    std::vector<Segment> segments = segments_of(std::move(fields));
    require(recurrent_states.size() <= segments.size(), "there are more states than segments");
    for (size_t i = 0; i < recurrent_states.size(); ++i) segments[i].state = recurrent_states[i];
    const Batch batch(segments, model_.limits());
    require(taps.size() <= kMaxTaps, "a pass has more than 64 taps");
    for (int tap : taps)
      require(tap >= 0 && tap <= model_.layers() + 1, "a tap is outside the layers");
    require(!hidden_states || fits(*hidden_states, batch), "a head needs a state for each row");
    for (size_t i = 0; i < scored_groups.size(); ++i) {
      require(scored_groups[i] > (i ? scored_groups[i - 1] : -1) &&
                  scored_groups[i] < ceil_div(model_.outputs(), kGroup),
              "the scored groups must ascend within the outputs");
    }
    FloatTable logits = new_table(batch.output_rows.size(), model_.outputs());
    FloatTable tapped = new_table(batch.rows.size() * taps.size(), model_.hidden());
    std::fill_n(tapped.data(), tapped.shape(0) * padded(model_.hidden()), 0.0f);
    {
      const nb::gil_scoped_release release;
      model_.forward(
          batch, logits.data(), SignalCheck(),
          {hidden_states ? hidden_states->data() : nullptr, taps, tapped.data(), scored_groups});
    }
    return {logits, tapped};
  }

  void store_context(std::vector<SegmentFields> fields, Array<const float, 2> hidden_states) {
    const std::vector<Segment> segments = segments_of(std::move(fields));
    const Batch batch(segments, model_.limits());
    require(fits(hidden_states, batch) && model_.hidden_state_width() == model_.hidden(),
            "a context needs a state for each row");
    const nb::gil_scoped_release release;
    model_.store_context(batch, hidden_states.data());
  }

  void move(const std::vector<int>& pages, const std::vector<int>& sources, int first) {
    const nb::gil_scoped_release release;
    model_.move(pages, sources, first);
  }

 private:
  static std::vector<Segment> segments_of(std::vector<SegmentFields> fields) {
    std::vector<Segment> segments;
    for (auto& [tokens, parents, pages, start, cached, outputs] : fields) {
      segments.push_back(
          {std::move(tokens), std::move(parents), std::move(pages), start, cached, outputs});
    }
    return segments;
  }

  bool fits(const Array<const float, 2>& hidden_states, const Batch& batch) const {
    return hidden_states.shape(0) == batch.rows.size() &&
           hidden_states.shape(1) == size_t(model_.hidden_state_width());
  }

  OwnedWeights weights_;
  Array<uint8_t, 1> kv_memory_;
  Model model_;
};

}  // namespace
}  // namespace forerun
