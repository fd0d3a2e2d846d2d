// A whole model, for Python.
#pragma once

#include <chrono>
#include <tuple>

#include "../model.h"
#include "owned_blocks.h"

namespace forerun {
namespace {

constexpr size_t kMaxTaps = 64;

using OwnedLayer = std::pair<OwnedMixer, OwnedFeedForward>;
using SegmentFields =
    std::tuple<std::vector<int>, std::vector<int>, std::vector<int>, int, int, int>;

// Lets Ctrl-C end a long pass. Short passes never touch the interpreter lock.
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

// A Model that keeps its weights and KV memory alive.
class OwnedModel {
 public:
  OwnedModel(const OwnedMatrix& embedding, const std::vector<OwnedLayer>& layers, Vector final_norm,
             const OwnedMatrix& head, float epsilon, float embedding_scale, int context,
             Array<uint8_t, 1> kv_memory, const std::string& kernels, Pool& pool,
             bool taps_final_norm)
      : embedding_(embedding),
        head_(head),
        layers_(layers),
        kv_memory_(kv_memory),
        model_({embedding_.view, weights_of(layers_), copied(final_norm), head_.view, epsilon,
                embedding_scale, taps_final_norm},
               context, kv_memory.data(), kv_memory.size(), kernels_named(kernels), pool) {}

  // The logits, and a row of hidden states for each row of the pass and each tap.
  std::pair<FloatTable, FloatTable> forward(std::vector<SegmentFields> fields,
                                            const std::vector<int>& taps,
                                            std::optional<Array<const float, 2>> states,
                                            const std::vector<int>& scored) {
    const std::vector<Segment> segments = segments_of(std::move(fields));
    const Batch batch(segments, model_.limits());
    require(taps.size() <= kMaxTaps, "a pass has more than 64 taps");
    for (int tap : taps) require(tap >= 0 && tap <= model_.layers(), "a tap is outside the layers");
    require(!states || fits(*states, batch), "a head needs a state for each row");
    for (size_t i = 0; i < scored.size(); ++i) {
      require(
          scored[i] > (i ? scored[i - 1] : -1) && scored[i] < ceil_div(model_.outputs(), kGroup),
          "the scored groups must ascend within the outputs");
    }
    FloatTable logits = new_table(batch.output_rows.size(), model_.outputs());
    FloatTable tapped = new_table(batch.rows.size() * taps.size(), model_.hidden());
    std::fill_n(tapped.data(), tapped.shape(0) * padded(model_.hidden()), 0.0f);
    {
      const nb::gil_scoped_release release;
      model_.forward(batch, logits.data(), SignalCheck(),
                     {states ? states->data() : nullptr, taps, tapped.data(), scored});
    }
    return {logits, tapped};
  }

  void store_context(std::vector<SegmentFields> fields, Array<const float, 2> states) {
    const std::vector<Segment> segments = segments_of(std::move(fields));
    const Batch batch(segments, model_.limits());
    require(fits(states, batch), "a context needs a state for each row");
    const nb::gil_scoped_release release;
    model_.store_context(batch, states.data());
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

  bool fits(const Array<const float, 2>& states, const Batch& batch) const {
    return states.shape(0) == batch.rows.size() && states.shape(1) == size_t(model_.hidden());
  }

  static std::vector<LayerWeights> weights_of(const std::vector<OwnedLayer>& layers) {
    std::vector<LayerWeights> weights;
    for (const auto& [mixer, feed_forward] : layers)
      weights.push_back({mixer.weights, feed_forward.weights});
    return weights;
  }

  OwnedMatrix embedding_, head_;
  std::vector<OwnedLayer> layers_;
  Array<uint8_t, 1> kv_memory_;
  Model model_;
};

}  // namespace
}  // namespace forerun
