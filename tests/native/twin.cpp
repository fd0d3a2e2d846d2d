// Compares the kernels named on the command line with the scalar ones, bit for bit, on whole passes
// and tall products in every format. It needs no Python, so that it can be cross-compiled and run
// in an emulator.
#include <cmath>
#include <cstdio>
#include <deque>
#include <numeric>
#include <random>

#include "cpu.h"
#include "ggml.h"
#include "model.h"
#include "pack.h"
#include "require.h"
#include "self_check.h"

using namespace forerun;

namespace {

constexpr int kHidden = 256;
constexpr int kVocabulary = 40;
constexpr int kHeadDim = 64;
constexpr int kTokens = 45;

class RandomModel {
 public:
  RandomModel(Format format, bool gemma_like, Pool& pool) : format_(format), pool_(pool) {
    const auto sometimes = [&](int size) { return gemma_like ? norm(size) : Norm(); };
    weights = {matrix(kVocabulary), {}, norm(kHidden), matrix(kVocabulary), 1e-5f, 2};
    const Rope rope = {norm(24), 1.1f};
    using Kind = Activation::Kind;
    for (int layer = 0; layer < 2; ++layer) {
      AttentionWeights attention = {matrix(kHidden),
                                    matrix(kHeadDim),
                                    matrix(kHeadDim),
                                    matrix(kHidden),
                                    norm(kHidden),
                                    sometimes(kHeadDim),
                                    sometimes(kHeadDim),
                                    ResidualAdd{sometimes(kHidden)},
                                    kHeadDim,
                                    0.125f,
                                    rope,
                                    gemma_like ? 7 : 0};
      attention.quantises_kv = layer;
      attention.sinks = sometimes(kHidden / kHeadDim);
      const GatedMlpWeights mlp = {matrix(kHidden),
                                   matrix(kHidden),
                                   matrix(kHidden),
                                   norm(kHidden),
                                   ResidualAdd{sometimes(kHidden)},
                                   {gemma_like ? Kind::gelu : Kind::silu}};
      weights.layers.push_back({attention, {mlp}});
    }
    // The kernels of the other kinds of sublayer do not depend on the format.
    if (format != Format::q8) return;
    AttentionWeights gated = std::get<AttentionWeights>(weights.layers[0].mixer);
    gated.query = matrix(2 * kHidden);
    gated.gated = true;
    const DeltaNetWeights delta_net = {matrix(16),
                                       matrix(16),
                                       matrix(96),
                                       matrix(96),
                                       matrix(2),
                                       matrix(2),
                                       matrix(kHidden, 96),
                                       norm(kHidden),
                                       norm(48),
                                       floats(128 * 4, 0, 1),
                                       norm(2),
                                       floats(2, -0.2f, 0.1f),
                                       1,
                                       false};
    const ExpertWeights experts = {matrix(1),        matrix(kGroup),
                                   matrix(kGroup),   matrix(kHidden, kGroup),
                                   {1, false, true}, {Kind::clamped, 0.5f, 1.7f},
                                   norm(kHidden),    {}};
    weights.layers.push_back({delta_net, {experts}});
    weights.layers.push_back({gated, {}});
    weights.logit_cap = 3;
  }

  Weights weights;

  std::vector<float> floats(int count, float mean, float spread) {
    std::vector<float> values(count);
    for (float& value : values) value = mean + spread * (float(random_() % 2001) / 1000 - 1);
    return values;
  }

  Matrix matrix(int outputs, int inputs = kHidden) {
    const auto& data = storage_.emplace_back(packed_bytes(format_, outputs, inputs));
    const Matrix made = {format_, outputs, inputs, data.data(), nullptr};
    require(!is_ggml(format_)
                ? pack(made, 0, outputs, floats(outputs * inputs, 0, 0.1f).data(), pool_)
                : pack_ggml(made, 0, outputs, blocks(outputs, inputs).data(), pool_),
            "the weights are not finite");
    return made;
  }

 private:
  Norm norm(int size) { return floats(size, 1, 0.3f); }

  // Random bytes reach every level. Only the f16 fields need a sane exponent.
  std::vector<uint8_t> blocks(int outputs, int inputs) {
    std::vector<uint8_t> bytes(outputs * ggml_row_bytes(format_, inputs));
    for (uint8_t& byte : bytes) byte = uint8_t(random_());
    const size_t size = ggml_row_bytes(format_, ggml_block_inputs(format_));
    if (format_ == Format::mxfp4) {
      for (size_t at = 0; at < bytes.size(); at += size) bytes[at] = 116 + bytes[at] % 6;
      return bytes;
    }
    for (size_t at = format_ == Format::q6_k ? size - 2 : 0; at < bytes.size(); at += size) {
      for (int half = 0; half <= has_offsets(format_); ++half) {
        bytes[at + 2 * half + 1] &= has_span_scale(format_) ? 0x83 : 0x97;
      }
    }
    return bytes;
  }

  Format format_;
  Pool& pool_;
  std::mt19937 random_;
  std::deque<std::vector<uint8_t>> storage_;
};

std::vector<float> logits_of(const Weights& weights, const Kernels& kernels, Pool& pool,
                             const std::vector<int>& chunks) {
  std::vector<uint8_t> kv(2 * page_bytes(weights.layers));
  Model model(weights, kTokens, kv.data(), kv.size(), kernels, pool);
  RecurrentState state(model.state_shapes());
  RecurrentState* const own = model.state_shapes().empty() ? nullptr : &state;
  std::vector<float> logits(kTokens * padded(kVocabulary));
  for (int start = 0, turn = 0, count; start < kTokens; start += count) {
    count = smaller(chunks[turn++ % chunks.size()], kTokens - start);
    std::vector<Segment> segments = {{{}, {}, {1, 0}, start, 0, count, own}};
    std::vector<int> path;
    for (int i = 0; i < count; ++i) {
      segments[0].tokens.push_back((start + i) * 7 % kVocabulary);
      segments[0].parents.push_back(i - 1);
      path.push_back(i);
    }
    model.forward(Batch(segments, model.limits()), &logits[start * padded(kVocabulary)], [] {});
    if (own) own->commit(path);
  }
  return logits;
}

// Accumulates onto ones, and leaves a spare row of ones at the end to reveal a write past the last
// row.
std::vector<float> product_of(const Matrix& matrix, const std::vector<float>& values,
                              const Kernels& kernels) {
  const int rows = int(values.size()) / matrix.inputs;
  MatmulInputs inputs(kernels);
  inputs.reset(rows, {&matrix});
  for (int row = 0; row < rows; ++row) inputs.set_row(row, &values[row * matrix.inputs]);
  std::vector<float> out((rows + 1) * kGroup, 1);
  inputs.multiply(matrix, 0, out.data(), kGroup, true);
  return out;
}

// These shapes give AMX tiles of every height, with and without spare rows, and several bands. AMX
// takes the small row counts only with many groups. One or two groups do not fill its pipeline.
constexpr struct {
  int rows, groups;
} kTallShapes[] = {{13, 33}, {16, 34}, {19, 33}, {24, 34}, {27, 11},
                   {32, 1},  {47, 1},  {65, 2},  {97, 11}, {270, 3}};

bool tall_products_agree(RandomModel& model, Format format, const Kernels& kernels,
                         const Kernels& scalar) {
  const std::vector<float> bias = model.floats(kGroup, 0, 1);
  const int nest = is_ggml(format) ? ggml_block_inputs(format) / kGroup : 1;
  for (const auto& [rows, groups] : kTallShapes) {
    Matrix matrix = model.matrix(kGroup, ceil_div(groups, nest) * nest * kGroup);
    matrix.bias = bias.data();
    const std::vector<float> values = model.floats(rows * matrix.inputs, 0, 1);
    if (product_of(matrix, values, kernels) != product_of(matrix, values, scalar)) return false;
  }
  return true;
}

}  // namespace

int main(int count, char** names) {
  require(count > 1, "name the kernels to test");
  require(!agrees_with_scalar(kAvx2TwinKernels), "the self-check passes kernels with other bits");
  Pool pool(2);
  int failures = 0;
  for (int format = 0; format < kFormatCount; ++format) {
    RandomModel model(Format(format), format % 2, pool);
    for (int index = 1; index < count; ++index) {
      const std::string name = names[index];
      const Kernels& scalar =
          name == "avx2" || name == "avx512bw" ? kAvx2TwinKernels : kScalarKernels;
      const std::vector<float> twin = logits_of(model.weights, scalar, pool, {kTokens});
      const float sum = std::accumulate(twin.begin(), twin.end(), 0.0f);
      require(std::isfinite(sum) && sum != 0, "the logits would be equal for no good reason");
      const Kernels& kernels = kernels_named(names[index]);
      // Together the chunks give vector tiles of every height: 35 rows are 12, 12 and 11.
      if (logits_of(model.weights, kernels, pool, {1, 2, 3, 4, 5, 6, 7, 8, 9}) == twin &&
          logits_of(model.weights, kernels, pool, {10, 35}) == twin &&
          tall_products_agree(model, Format(format), kernels, scalar)) {
        continue;
      }
      std::printf("%s differs from scalar at %s\n", names[index], kTraits[format].name);
      ++failures;
    }
  }
  for (int index = 1; index < count && !failures; ++index) std::printf("%s agrees\n", names[index]);
  return failures > 0;
}
