// A whole model, for Python.
#pragma once

#include <chrono>
#include <map>
#include <tuple>

#include "../model.h"
#include "matrices.h"

namespace forerun {
namespace {

constexpr size_t kMaxTaps = 64;

// Matrices and norms by name, the RoPE's number, and the window.
using LayerFields =
    std::tuple<std::map<std::string, OwnedMatrix>, std::map<std::string, Vector>, int, int>;
using RopeFields = std::pair<std::vector<float>, float>;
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
  OwnedModel(const OwnedMatrix& embedding, const std::vector<LayerFields>& layers,
             Vector final_norm, const OwnedMatrix& head, const std::vector<RopeFields>& ropes,
             int head_dim, float epsilon, float embedding_scale, float score_scale, bool gelu,
             int context, Array<uint8_t, 1> kv_memory, const std::string& kernels, Pool& pool,
             bool norm_before_residual, bool norm_output)
      : kv_memory_(kv_memory),
        model_(
            {keep(embedding), keep(layers), copied(final_norm), keep(head), keep(ropes), head_dim,
             epsilon, embedding_scale, score_scale, gelu, norm_before_residual, norm_output},
            context, kv_memory.data(), kv_memory.size(), kernels_named(kernels), pool) {}

  // The logits, and a row of hidden states for each row of the pass and each tap.
  std::pair<FloatTable, FloatTable> forward(std::vector<SegmentFields> fields,
                                            const std::vector<int>& taps,
                                            std::optional<Array<const float, 2>> states,
                                            const std::vector<int>& scored) {
    std::vector<Segment> segments;
    for (auto& [tokens, parents, pages, start, cached, outputs] : fields) {
      segments.push_back(
          {std::move(tokens), std::move(parents), std::move(pages), start, cached, outputs});
    }
    const Batch batch(segments, model_.limits());
    const Shape& shape = model_.shape();
    require(taps.size() <= kMaxTaps, "a pass has more than 64 taps");
    for (int tap : taps) require(tap >= 0 && tap <= shape.layers, "a tap is outside the layers");
    require(shape.is_head ? states && states->shape(0) == batch.rows.size() &&
                                states->shape(1) == size_t(shape.hidden)
                          : !states,
            "a head, and nothing else, needs a state for each row");
    for (size_t i = 0; i < scored.size(); ++i) {
      require(scored[i] > (i ? scored[i - 1] : -1) && scored[i] < ceil_div(shape.outputs, kGroup),
              "the scored groups must ascend within the outputs");
    }
    FloatTable logits = new_table(batch.output_rows.size(), shape.outputs);
    FloatTable tapped = new_table(batch.rows.size() * taps.size(), shape.hidden);
    std::fill_n(tapped.data(), tapped.shape(0) * padded(shape.hidden), 0.0f);
    {
      const nb::gil_scoped_release release;
      model_.forward(batch, logits.data(), SignalCheck(),
                     {states ? states->data() : nullptr, taps, tapped.data(), scored});
    }
    return {logits, tapped};
  }

  void move(const std::vector<int>& pages, const std::vector<int>& sources, int first) {
    const nb::gil_scoped_release release;
    model_.move(pages, sources, first);
  }

 private:
  Matrix keep(const OwnedMatrix& matrix) { return matrices_.emplace_back(matrix).view; }

  std::vector<Layer> keep(const std::vector<LayerFields>& fields) {
    std::vector<Layer> layers;
    for (const LayerFields& layer : fields) {
      const auto matrix = [&](const char* name) {
        require(std::get<0>(layer).count(name), "a layer lacks a matrix");
        return keep(std::get<0>(layer).at(name));
      };
      const auto norm = [&](const char* name) {
        return std::get<1>(layer).count(name) ? copied(std::get<1>(layer).at(name)) : Norm();
      };
      layers.push_back({matrix("query"), matrix("key"), matrix("value"), matrix("output"),
                        matrix("gate"), matrix("up"), matrix("down"), norm("attention_norm"),
                        norm("mlp_norm"), norm("query_norm"), norm("key_norm"),
                        norm("attention_out_norm"), norm("mlp_out_norm"), std::get<2>(layer),
                        std::get<3>(layer), norm("state_norm")});
    }
    return layers;
  }

  static std::vector<Rope> keep(const std::vector<RopeFields>& fields) {
    std::vector<Rope> ropes;
    for (const auto& [frequencies, magnitude] : fields) ropes.push_back({frequencies, magnitude});
    return ropes;
  }

  std::vector<OwnedMatrix> matrices_;
  Array<uint8_t, 1> kv_memory_;
  Model model_;
};

}  // namespace
}  // namespace forerun
