// The `_native` module. Every size and id that comes from Python is checked before it is used.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "../ranking.h"
#include "owned_model.h"

using namespace nb::literals;

namespace forerun {
namespace {

uint32_t read_memory(Array<const uint8_t, 1> memory, int streams, bool prefetch, Pool& pool) {
  require(streams >= 1 && streams <= 64, "there must be 1 to 64 streams");
  constexpr int kSharesPerThread = 16;
  const int tasks = pool.threads() * kSharesPerThread;
  const size_t share = memory.size() / tasks;
  const Kernels& kernels = *supported_kernels().front();
  std::atomic<uint32_t> sum{0};
  with_pool(pool, [&] {
    pool.run(tasks, [&](int task, int) {
      sum += kernels.read(memory.data() + task * share, share, streams, prefetch);
    });
  });
  return sum;
}

std::vector<std::pair<int, double>> best_tokens(Vector scores, int k, std::optional<uint64_t> key,
                                                float floor) {
  require(k >= 1 && k <= 1024, "k must be from 1 to 1024");
  std::vector<std::pair<int, double>> best;
  for (const Ranked& ranked : top_k(scores.data(), dimension(scores.size()), k, key, floor)) {
    best.emplace_back(ranked.token, ranked.score);
  }
  return best;
}

// Returns the task count of each job that `action` runs. No other thread may use the pool
// meanwhile.
std::vector<int> count_tasks(Pool& pool, const nb::callable& action) {
  pool.task_counts.emplace();
  action();
  return *std::exchange(pool.task_counts, std::nullopt);
}

std::vector<std::string> kernel_names() {
  std::vector<std::string> names;
  for (const Kernels* kernels : supported_kernels()) names.emplace_back(kernels->name);
  return names;
}

}  // namespace
}  // namespace forerun

NB_MODULE(_native, module) {
  using namespace forerun;
  // A daemon thread may still hold a model when the interpreter exits.
  nb::set_leak_warnings(false);

  module.attr("LAYOUT_VERSION") = kLayoutVersion;
  module.attr("PAGE_SLOTS") = kPageSlots;
  module.attr("GROUP") = kGroup;

  nb::enum_<Format> formats(module, "Format");
  for (int index = 0; index < kFormatCount; ++index)
    formats.value(kTraits[index].name, Format(index));

  nb::class_<Pool>(module, "Pool")
      .def(nb::init<int>())
      .def_prop_ro("threads", &Pool::threads)
      .def("count_tasks", count_tasks);

  nb::class_<OwnedMatrix>(module, "Matrix")
      .def(nb::init<Format, int, int, Array<const uint8_t, 1>, std::optional<Vector>, int>(),
           "format"_a, "outputs"_a, "inputs"_a, "packed"_a.noconvert(), "bias"_a = nb::none(),
           "count"_a = 1)
      .def("unpack", &OwnedMatrix::unpack)
      .def("rows", &OwnedMatrix::rows)
      .def("multiply", &OwnedMatrix::multiply, "rows"_a, "kernels"_a, "pool"_a = nb::none());

  nb::enum_<Activation::Kind>(module, "ActivationKind")
      .value("silu", Activation::Kind::silu)
      .value("gelu", Activation::Kind::gelu)
      .value("clamped", Activation::Kind::clamped);
  nb::class_<Activation>(module, "Activation")
      .def(nb::init<Activation::Kind, float, float>(), "kind"_a, "limit"_a = 0, "slope"_a = 0);

  nb::class_<OwnedMixer>(module, "Mixer");
  module.def("attention", attention, "matrices"_a, "vectors"_a, "head_dim"_a, "score_scale"_a,
             "rope_frequencies"_a, "rope_magnitude"_a, "window"_a, "norm_before_residual"_a = false,
             "bidirectional"_a = false, "shared_window"_a = false, "branch_scale"_a = 1,
             "gated"_a = false, "norms_values"_a = false, "kv_layer"_a = -1,
             "keeps_only_window"_a = false, "index_block"_a = 0, "index_chosen"_a = 0,
             "quantises_kv"_a = false, "query_growth"_a = 0, "query_period"_a = 1);
  module.def("delta_net", delta_net, "matrices"_a, "vectors"_a, "key_heads"_a, "tiled"_a,
             "sigmoid_gate"_a = false);
  module.def("short_convolution", short_convolution, "matrices"_a, "vectors"_a);
  nb::class_<OwnedFeedForward>(module, "FeedForward");
  module.def("gated_mlp", gated_mlp, "matrices"_a, "vectors"_a, "activation"_a,
             "branch_scale"_a = 1);
  module.def("experts", experts, "matrices"_a, "vectors"_a, "activation"_a, "branch_scale"_a,
             "chosen"_a, "sigmoid"_a, "normalised"_a, "scale"_a);
  module.def("layer_embedding", layer_embedding, "matrices"_a, "vectors"_a, "first"_a, "total"_a);
  nb::class_<OwnedGate>(module, "StreamGate");
  module.def("stream_gate", stream_gate, "matrices"_a, "vectors"_a);
  nb::class_<OwnedNgrams>(module, "NgramEmbedding");
  module.def("ngram_embedding", ngram_embedding, "matrices"_a, "vectors"_a, "multipliers"_a,
             "sizes"_a, "boundary"_a);

  nb::class_<OwnedWeights>(module, "Weights")
      .def(nb::init<const Matrices&, const Vectors&, const std::vector<OwnedLayer>&, float, float,
                    bool, float, const std::optional<OwnedStreams>&>(),
           "matrices"_a, "vectors"_a, "layers"_a, "epsilon"_a, "embedding_scale"_a,
           "taps_final_norm"_a = true, "logit_cap"_a = 0, "streams"_a = nb::none());

  nb::class_<RecurrentState>(module, "RecurrentState")
      .def_prop_ro("length", &RecurrentState::length)
      .def_prop_ro("recent", &RecurrentState::recent)
      .def("commit", &RecurrentState::commit)
      .def("pieces", [](RecurrentState& state) {
        std::vector<nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>> arrays;
        for (const StatePiece& piece : state.pieces()) {
          if (piece.bytes) arrays.push_back({piece.data, {piece.bytes}, nb::find(state)});
        }
        return arrays;
      });

  nb::class_<OwnedModel>(module, "Model")
      .def(nb::init<const OwnedWeights&, int, Array<uint8_t, 1>, const std::string&, Pool&>(),
           "weights"_a, "context"_a, "kv_memory"_a.noconvert(), "kernels"_a, "pool"_a,
           nb::keep_alive<1, 6>())
      .def(nb::init<const OwnedWeights&, const OwnedModel&, const std::string&, Pool&>(),
           "weights"_a, "lender"_a, "kernels"_a, "pool"_a, nb::keep_alive<1, 5>())
      .def("new_state", &OwnedModel::new_state, "length"_a = 0)
      .def("settle", &OwnedModel::settle)
      .def("snapshot", &OwnedModel::snapshot)
      .def("forward", &OwnedModel::forward, "segments"_a, "taps"_a = std::vector<int>(),
           "states"_a = nb::none(), "scored"_a = std::vector<int>(), "sequences"_a = nb::tuple())
      .def("store_context", &OwnedModel::store_context)
      .def("move", &OwnedModel::move);

  module.def("supported_kernels", kernel_names);
  module.def("packed_bytes", [](Format format, int outputs, int inputs) {
    return packed_bytes(format, table_rows(outputs), dimension(inputs));
  });
  module.def(
      "kv_page_bytes",
      [](int kv_heads, int head_dim, bool quantised) {
        return KvCache::page_bytes(dimension(kv_heads), dimension(head_dim), quantised);
      },
      "kv_heads"_a, "head_dim"_a, "quantised"_a = false);
  module.def(
      "state_bytes",
      [](int history_width, int history_rows, size_t matrix_floats, int kv_heads, int head_dim,
         int window) {
        return StateShape{history_width, history_rows, matrix_floats, kv_heads, head_dim, window}
            .bytes();
      },
      "history_width"_a = 0, "history_rows"_a = 0, "matrix_floats"_a = 0, "kv_heads"_a = 0,
      "head_dim"_a = 0, "window"_a = 0);
  module.def("pack", pack_rows, "format"_a, "outputs"_a, "first"_a, "rows"_a,
             "packed"_a.noconvert(), "pool"_a);
  module.def("pack_ggml", pack_ggml_rows, "format"_a, "outputs"_a, "first"_a, "rows"_a.noconvert(),
             "packed"_a.noconvert(), "pool"_a);
  module.def("dequantise", dequantise, "format"_a, "rows"_a.noconvert());
  module.def("read_memory", read_memory);
  module.def("noise_key", noise_key);
  module.def("top_k", best_tokens, "scores"_a, "k"_a, "key"_a = nb::none(), "floor"_a = -INFINITY);
}
