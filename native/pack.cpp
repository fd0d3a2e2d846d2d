#include "pack.h"

#include <algorithm>
#include <cmath>

#include "ggml.h"

namespace forerun {
namespace {

void put(const uint8_t* address, const void* from, size_t bytes) {
  std::memcpy(const_cast<uint8_t*>(address), from, bytes);
}

const uint8_t* half_at(Format format, const Block& block, int lane, int number) {
  return (is_nested(format) ? block.nest : block.extras) + number * kHalvesBytes + lane * 2;
}

// Under 8 bits the largest weight takes the lowest level, whatever its sign, so that all are used.
Group quantised(Format format, const float* weights) {
  const float magnitude = largest_magnitude(weights);
  const bool positive = std::find(weights, weights + kGroup, magnitude) != weights + kGroup;
  const int zero = zero_level(format);
  const float scale =
      format == Format::q8 ? magnitude / 127 : (positive ? magnitude : -magnitude) / float(-zero);
  const float inverse = std::fabs(scale) > 1e-30f ? 1 / scale : 0;
  Group group = {};
  group.halves[0] = float_to_half(scale);
  for (int i = 0; i < kGroup; ++i) {
    group.levels[i] = uint8_t(smaller(round_to_int(weights[i] * inverse), zero - 1) + zero);
  }
  return group;
}

bool store_group(Format format, const Group& group, int lane, const Block& block) {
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
  for (int number = 0; number < larger(group_halves(format), nest_halves(format)); ++number) {
    put(half_at(format, block, lane, number), group.halves + number, 2);
  }
  for (int number = 0; number < group_factors(format); ++number) {
    put(block.extras + number * kLanes + lane, group.factors + number, 1);
  }
  return group.is_finite();
}

Group load_group(Format format, int lane, const Block& block) {
  Group group = {};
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
  for (int number = 0; number < larger(group_halves(format), nest_halves(format)); ++number) {
    std::memcpy(group.halves + number, half_at(format, block, lane, number), 2);
  }
  for (int number = 0; number < group_factors(format); ++number) {
    group.factors[number] = int8_t(block.extras[number * kLanes + lane]);
  }
  return group;
}

bool store_floats(Format format, const float* weights, int lane, const Block& block) {
  const float magnitude = largest_magnitude(weights);
  if (!std::isfinite(magnitude)) return false;
  if (!is_float(format)) return store_group(format, quantised(format, weights), lane, block);
  for (int i = 0; i < kGroup; ++i) {
    const uint16_t half = (format == Format::bf16 ? float_to_bf16 : float_to_half)(weights[i]);
    const void* value = format == Format::f32 ? static_cast<const void*>(weights + i) : &half;
    put(float_at(format, block, lane, i), value, bits(format) / 8);
  }
  return format != Format::f16 || std::isfinite(half_to_float(float_to_half(magnitude)));
}

void load_floats(Format format, int lane, const Block& block, int count, float* weights) {
  if (!is_float(format)) return load_group(format, lane, block).to_floats(format, count, weights);
  for (int i = 0; i < count; ++i) {
    const uint8_t* address = float_at(format, block, lane, i);
    const auto half = read_unaligned<uint16_t>(address);
    weights[i] = format == Format::f32    ? read_unaligned<float>(address)
                 : format == Format::bf16 ? bf16_to_float(half)
                                          : half_to_float(half);
  }
}

// `store(format, row, group, lane, block)` also gets the rows that pad the last panels.
template <class Store>
bool for_each_group(const Matrix& matrix, int first, int count, Pool& pool, Store store) {
  std::atomic<bool> representable{true};
  with_format(matrix.format, [&](auto format) {
    pool.run(padded(count) / kLanes, [&](int panel, int) __attribute__((flatten)) {
      for (int group = 0; group < ceil_div(matrix.inputs, kGroup); ++group) {
        const Block block = block_at(matrix, first / kLanes + panel, group);
        for (int lane = 0; lane < kLanes; ++lane) {
          if (!store(format, panel * kLanes + lane, group, lane, block)) representable = false;
        }
      }
    });
  });
  return representable;
}

}  // namespace

bool pack(const Matrix& matrix, int first, int count, const float* weights, Pool& pool) {
  const auto store = [&](Format format, int row, int group, int lane, const Block& block) {
    float some[kGroup] = {};
    if (row < count) {
      std::copy_n(weights + size_t(row) * matrix.inputs + group * kGroup,
                  smaller(kGroup, matrix.inputs - group * kGroup), some);
    }
    return store_floats(format, some, lane, block);
  };
  return for_each_group(matrix, first, count, pool, store);
}

bool pack_ggml(const Matrix& matrix, int first, int count, const uint8_t* rows, Pool& pool) {
  const size_t row_bytes = ggml_row_bytes(matrix.format, matrix.inputs);
  const auto store = [&](Format format, int row, int group, int lane, const Block& block) {
    const Group found = row < count ? ggml_group(format, rows + row * row_bytes, group) : Group{};
    return !is_float(format) && store_group(format, found, lane, block);
  };
  return for_each_group(matrix, first, count, pool, store);
}

void unpack_row(const Matrix& matrix, int output, float* weights) {
  for (int input = 0; input < matrix.inputs; input += kGroup) {
    load_floats(matrix.format, output % kLanes, block_at(matrix, output / kLanes, input / kGroup),
                smaller(kGroup, matrix.inputs - input), weights + input);
  }
}

}  // namespace forerun
