#include "pack.h"

#include <algorithm>
#include <cmath>

#include "ggml.h"
#include "hadamard.h"
#include "quantise.h"

namespace forerun {
namespace {

void put(const uint8_t* address, const void* from, size_t bytes) {
  std::memcpy(const_cast<uint8_t*>(address), from, bytes);
}

const uint8_t* half_at(Format format, const WeightBlock& block, int lane, int number) {
  return (has_span_scale(format) ? block.span_scales : block.extras) + number * kHalvesBytes +
         lane * 2;
}

bool store_group(Format format, const WeightGroup& group, int lane, const WeightBlock& block) {
  uint32_t quads[kQuads], lines[kQuads] = {}, highs[2] = {};
  std::memcpy(quads, group.levels, kGroup);
  for (int quad = 0; quad < kQuads; ++quad) {
    if (bits(format) == 8) {
      lines[quad] = quads[quad];
    } else {
      lines[quad % 4] |= (quads[quad] & 0x0f0f0f0f) << (quad / 4 * 4);
      highs[quad * high_lines(format) / 8] |= (quads[quad] >> 4 & 0x03030303)
                                              << high_shift(format, quad);
    }
  }
  for (int line = 0; line < block_lines(format); ++line) {
    put(line_of(format, block, line) + lane * 4, lines + line, 4);
  }
  for (int line = 0; line < high_lines(format); ++line) {
    put(high_line_of(format, block, 0) + line * kLineBytes + lane * 4, highs + line, 4);
  }
  for (int number = 0; number < larger(group_halves(format), span_halves(format)); ++number) {
    put(half_at(format, block, lane, number), group.halves + number, 2);
  }
  for (int number = 0; number < group_factors(format); ++number) {
    put(block.extras + number * kLanes + lane, group.factors + number, 1);
  }
  return group.is_finite();
}

WeightGroup load_group(Format format, int lane, const WeightBlock& block) {
  WeightGroup group = {};
  for (int quad = 0; quad < kQuads; ++quad) {
    auto levels =
        read_unaligned<uint32_t>(line_of(format, block, quad % block_lines(format)) + lane * 4);
    if (bits(format) < 8) levels = levels >> (quad / 4 * 4) & 0x0f0f0f0f;
    if (high_lines(format)) {
      const auto high = read_unaligned<uint32_t>(high_line_of(format, block, quad) + lane * 4);
      levels |= (high >> high_shift(format, quad) & ((1 << high_lines(format)) - 1) * 0x01010101)
                << 4;
    }
    std::memcpy(group.levels + quad * 4, &levels, 4);
  }
  for (int number = 0; number < larger(group_halves(format), span_halves(format)); ++number) {
    std::memcpy(group.halves + number, half_at(format, block, lane, number), 2);
  }
  for (int number = 0; number < group_factors(format); ++number) {
    group.factors[number] = int8_t(block.extras[number * kLanes + lane]);
  }
  return group;
}

bool store_floats(Format format, const float* weights, int lane, const WeightBlock& block) {
  for (int i = 0; i < kGroup; ++i) {
    const uint16_t half = (format == Format::bf16 ? float_to_bf16 : float_to_half)(weights[i]);
    const void* value = format == Format::f32 ? static_cast<const void*>(weights + i) : &half;
    put(float_at(format, block, lane, i), value, bits(format) / 8);
  }
  return format != Format::f16 ||
         std::isfinite(half_to_float(float_to_half(largest_magnitude(weights))));
}

void load_floats(Format format, int lane, const WeightBlock& block, float* weights) {
  if (!is_float(format)) return load_group(format, lane, block).to_floats(format, weights);
  for (int i = 0; i < kGroup; ++i) {
    const uint8_t* address = float_at(format, block, lane, i);
    const auto half = read_unaligned<uint16_t>(address);
    weights[i] = format == Format::f32    ? read_unaligned<float>(address)
                 : format == Format::bf16 ? bf16_to_float(half)
                                          : half_to_float(half);
  }
}

// One output's weights for one span, and where they are packed.
struct SpanLocation {
  int row, first_input, groups, lane;
  WeightBlock first;
};

// Calls store(format, location) for each span of each row, including rows that pad the last panels.
// Returns false if any call does.
template <class Store>
bool for_each_span(const Matrix& matrix, int first, int count, Pool& pool, Store store) {
  std::atomic<bool> representable{true};
  with_format(matrix.format, [&](auto format) {
    pool.run(
        padded(count) / kLanes, [&](int panel, int) __attribute__((flatten)) {
          for (int input = 0; input < matrix.inputs; input += kSpan) {
            const WeightBlock block = block_at(matrix, first / kLanes + panel, input / kGroup);
            const int groups = smaller(ceil_div(matrix.inputs - input, kGroup), kSpanGroups);
            for (int lane = 0; lane < kLanes; ++lane) {
              if (!store(format, {panel * kLanes + lane, input, groups, lane, block})) {
                representable = false;
              }
            }
          }
        });
  });
  return representable;
}

}  // namespace

bool pack(const Matrix& matrix, int first, int count, const float* weights, Pool& pool) {
  return for_each_span(matrix, first, count, pool, [&](Format format, const SpanLocation& at) {
    float span[kSpan] = {};
    if (at.row < count) {
      std::copy_n(weights + size_t(at.row) * matrix.inputs + at.first_input,
                  smaller(kSpan, matrix.inputs - at.first_input), span);
    }
    if (!std::isfinite(largest_magnitude(span, kSpan))) return false;
    WeightGroup groups[kSpanGroups] = {};
    if (!is_float(format)) quantise(format, span, at.groups, groups);
    bool fits = true;
    for (int group = 0; group < at.groups; ++group) {
      const WeightBlock block = neighbour(format, at.first, group, 0);
      fits &= is_float(format) ? store_floats(format, span + group * kGroup, at.lane, block)
                               : store_group(format, groups[group], at.lane, block);
    }
    return fits;
  });
}

bool pack_ggml(const Matrix& matrix, int first, int count, const uint8_t* rows, Pool& pool) {
  const size_t row_bytes = ggml_row_bytes(matrix.format, matrix.inputs);
  return for_each_span(matrix, first, count, pool, [&](Format format, const SpanLocation& at) {
    bool fits = is_ggml(format);
    for (int group = 0; group < at.groups && fits; ++group) {
      const int index = at.first_input / kGroup + group;
      const WeightGroup found =
          at.row < count ? ggml_group(format, rows + at.row * row_bytes, index) : WeightGroup{};
      fits = store_group(format, found, at.lane, neighbour(format, at.first, group, 0));
    }
    return fits;
  });
}

void unpack_row(const Matrix& matrix, int output, float* weights) {
  for (int input = 0; input < matrix.inputs; input += kSpan) {
    const int size = smaller(kSpan, matrix.inputs - input), groups = ceil_div(size, kGroup);
    const WeightBlock first = block_at(matrix, output / kLanes, input / kGroup);
    float span[kSpan];
    for (int group = 0; group < groups; ++group) {
      load_floats(matrix.format, output % kLanes, neighbour(matrix.format, first, group, 0),
                  span + group * kGroup);
    }
    if (matrix.format == Format::q8) unrotate_weights(span, groups);
    std::copy_n(span, size, weights + input);
  }
}

}  // namespace forerun
