// What Python sees. Every size and id that comes from Python is checked before it is used.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <chrono>
#include <memory>

#include "cpu.h"
#include "ggml.h"
#include "model.h"
#include "pack.h"
#include "ranking.h"
#include "require.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace forerun {
namespace {

template <class Value, int kDimensions>
using Array = nb::ndarray<Value, nb::ndim<kDimensions>, nb::c_contig, nb::device::cpu>;
using FloatTable = nb::ndarray<nb::numpy, float, nb::ndim<2>>;
using Vector = Array<const float, 1>;

constexpr int64_t kMaxDimension = 1 << 24;
constexpr size_t kMaxTaps = 64;

int dimension(int64_t size) {
  require(size > 0 && size <= kMaxDimension, "a dimension must be from 1 to 16777216");
  return int(size);
}

Matrix checked_matrix(Format format, int64_t outputs, int64_t inputs, const uint8_t* data,
                      size_t size) {
  const Matrix matrix = {format, dimension(outputs), dimension(inputs), data, nullptr};
  require(!is_nested(format) || inputs % (kNest * kGroup) == 0, "the rows must be whole blocks");
  require(size == packed_bytes(format, matrix.outputs, matrix.inputs),
          "the packed data has the wrong size");
  return matrix;
}

std::vector<float> copied(const Vector& values) {
  return {values.data(), values.data() + dimension(values.size())};
}

// A new array whose rows are padded(columns) apart.
FloatTable new_table(size_t rows, int columns) {
  float* data = new float[rows * padded(columns)];
  const nb::capsule owner(data,
                          [](void* memory) noexcept { delete[] static_cast<float*>(memory); });
  return FloatTable(data, {rows, size_t(columns)}, owner, {padded(columns), 1});
}

// Runs `work` with the pool to itself and the interpreter free.
template <class Work>
auto with_pool(Pool& pool, Work work) {
  const nb::gil_scoped_release release;
  const auto reservation = pool.reserve();
  return work();
}

// A Matrix that keeps its memory alive.
struct OwnedMatrix {
  OwnedMatrix(Format format, int outputs, int inputs, Array<const uint8_t, 1> packed,
              std::optional<Vector> bias_values)
      : view(checked_matrix(format, outputs, inputs, packed.data(), packed.size())), data(packed) {
    if (!bias_values) return;
    require(bias_values->size() == size_t(outputs), "the bias needs one value for each output");
    bias = std::make_shared<std::vector<float>>(copied(*bias_values));
    bias->resize(padded(outputs));
    view.bias = bias->data();
  }

  FloatTable unpack() const {
    FloatTable table = new_table(view.outputs, view.inputs);
    for (int output = 0; output < view.outputs; ++output) {
      unpack_row(view, output, &table(output, 0));
    }
    return table;
  }

  FloatTable multiply(Array<const float, 2> values, const std::string& kernels, Pool* given) const {
    require(values.shape(1) == size_t(view.inputs), "the rows have the wrong length");
    require(values.shape(0) >= 1 && values.shape(0) <= kMaxRows, "there must be 1 to 4096 rows");
    const int rows = int(values.shape(0));
    Inputs inputs(kernels_named(kernels));
    inputs.reset(rows, {&view});
    std::vector<float> row_values(padded(view.inputs));
    for (int row = 0; row < rows; ++row) {
      std::copy_n(&values(row, 0), view.inputs, row_values.begin());
      inputs.set_row(row, row_values.data());
    }
    FloatTable table = new_table(rows, view.outputs);
    std::optional<Pool> own;
    Pool& pool = given ? *given : own.emplace(1);
    with_pool(pool, [&] {
      pool.run(output_groups(view), [&](int group, int) {
        inputs.multiply(view, group, table.data(), padded(view.outputs));
      });
    });
    return table;
  }

  Matrix view;
  Array<const uint8_t, 1> data;
  std::shared_ptr<std::vector<float>> bias;
};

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

int checked_count(const Matrix& matrix, int first, size_t rows) {
  const int count = dimension(rows);
  require(first >= 0 && first <= matrix.outputs - count && first % kGroup == 0 &&
              (count % kGroup == 0 || first + count == matrix.outputs),
          "the rows must be whole groups of 32 within the matrix");
  return count;
}

bool pack_rows(Format format, int outputs, int first, Array<const float, 2> rows,
               Array<uint8_t, 1> packed, Pool& pool) {
  require(is_float(format) || format == Format::q8 || format == Format::q4,
          "floats cannot be rounded to this format");
  const Matrix matrix =
      checked_matrix(format, outputs, rows.shape(1), packed.data(), packed.size());
  const int count = checked_count(matrix, first, rows.shape(0));
  return with_pool(pool, [&] { return pack(matrix, first, count, rows.data(), pool); });
}

using GgmlRows = Array<const uint8_t, 2>;

int ggml_inputs(Format format, const GgmlRows& rows) {
  const int block = is_nested(format) ? kNest * kGroup : kGroup;
  require(!is_float(format) && rows.shape(1) % ggml_row_bytes(format, block) == 0,
          "the rows must be whole blocks");
  return dimension(rows.shape(1) / ggml_row_bytes(format, block) * block);
}

bool pack_ggml_rows(Format format, int outputs, int first, GgmlRows rows, Array<uint8_t, 1> packed,
                    Pool& pool) {
  const Matrix matrix =
      checked_matrix(format, outputs, ggml_inputs(format, rows), packed.data(), packed.size());
  const int count = checked_count(matrix, first, rows.shape(0));
  return with_pool(pool, [&] { return pack_ggml(matrix, first, count, rows.data(), pool); });
}

FloatTable dequantise(Format format, GgmlRows rows) {
  const int inputs = ggml_inputs(format, rows);
  FloatTable table = new_table(rows.shape(0), inputs);
  for (size_t row = 0; row < rows.shape(0); ++row) {
    for (int input = 0; input < inputs; input += kGroup) {
      ggml_group(format, &rows(row, 0), input / kGroup)
          .to_floats(format, kGroup, &table(row, input));
    }
  }
  return table;
}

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

std::vector<std::pair<int, double>> best_tokens(Vector scores, int k, std::optional<uint64_t> key) {
  require(k >= 1 && k <= 1024, "k must be from 1 to 1024");
  std::vector<std::pair<int, double>> best;
  for (const Ranked& ranked : top_k(scores.data(), dimension(scores.size()), k, key)) {
    best.emplace_back(ranked.token, ranked.score);
  }
  return best;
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
  for (int index = 0; index < kFormats; ++index) formats.value(kTraits[index].name, Format(index));

  nb::class_<Pool>(module, "Pool").def(nb::init<int>()).def_prop_ro("threads", &Pool::threads);

  nb::class_<OwnedMatrix>(module, "Matrix")
      .def(nb::init<Format, int, int, Array<const uint8_t, 1>, std::optional<Vector>>(), "format"_a,
           "outputs"_a, "inputs"_a, "packed"_a.noconvert(), "bias"_a = nb::none())
      .def("unpack", &OwnedMatrix::unpack)
      .def("multiply", &OwnedMatrix::multiply, "rows"_a, "kernels"_a, "pool"_a = nb::none());

  nb::class_<OwnedModel>(module, "Model")
      .def(nb::init<const OwnedMatrix&, const std::vector<LayerFields>&, Vector, const OwnedMatrix&,
                    const std::vector<RopeFields>&, int, float, float, float, bool, int,
                    Array<uint8_t, 1>, const std::string&, Pool&, bool, bool>(),
           "embedding"_a, "layers"_a, "final_norm"_a, "head"_a, "ropes"_a, "head_dim"_a,
           "epsilon"_a, "embedding_scale"_a, "score_scale"_a, "gelu"_a, "context"_a,
           "kv_memory"_a.noconvert(), "kernels"_a, "pool"_a, "norm_before_residual"_a = false,
           "norm_output"_a = false, nb::keep_alive<1, 15>())
      .def("forward", &OwnedModel::forward, "segments"_a, "taps"_a = std::vector<int>(),
           "states"_a = nb::none(), "scored"_a = std::vector<int>())
      .def("move", &OwnedModel::move);

  module.def("supported_kernels", kernel_names);
  module.def("packed_bytes", [](Format format, int outputs, int inputs) {
    return packed_bytes(format, dimension(outputs), dimension(inputs));
  });
  module.def("kv_page_bytes", [](int layers, int kv_heads, int head_dim) {
    return KvCache::page_bytes(dimension(layers), dimension(kv_heads), dimension(head_dim));
  });
  module.def("pack", pack_rows, "format"_a, "outputs"_a, "first"_a, "rows"_a,
             "packed"_a.noconvert(), "pool"_a);
  module.def("pack_ggml", pack_ggml_rows, "format"_a, "outputs"_a, "first"_a, "rows"_a.noconvert(),
             "packed"_a.noconvert(), "pool"_a);
  module.def("dequantise", dequantise, "format"_a, "rows"_a.noconvert());
  module.def("read_memory", read_memory);
  module.def("noise_key", noise_key);
  module.def("top_k", best_tokens, "scores"_a, "k"_a, "key"_a = nb::none());
}
