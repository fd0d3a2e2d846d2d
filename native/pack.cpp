#include "pack.h"

#include <algorithm>
#include <cmath>

#include "rounding.h"

namespace forerun {
namespace {

uint8_t* writable(const uint8_t* address) { return const_cast<uint8_t*>(address); }

const uint8_t* bf16_at(const Block& block, int lane, int input) {
  return line_of(Format::bf16, block, input / 2) + lane * 4 + input % 2 * 2;
}

float reciprocal(float scale) { return std::fabs(scale) > 1e-30f ? 1 / scale : 0; }

float quantise_q8(const float* weights, int32_t* levels) {
  const float scale = largest_magnitude(weights) / 127;
  const float inverse = reciprocal(scale);
  for (int i = 0; i < kGroup; ++i) levels[i] = round_to_int(weights[i] * inverse);
  return scale;
}

// The largest weight takes level -8, whatever its sign, so that all sixteen levels are used.
float quantise_q4(const float* weights, int32_t* levels) {
  const float magnitude = largest_magnitude(weights);
  const bool positive = std::find(weights, weights + kGroup, magnitude) != weights + kGroup;
  const float scale = (positive ? magnitude : -magnitude) / -8;
  const float inverse = reciprocal(scale);
  for (int i = 0; i < kGroup; ++i) levels[i] = smaller(round_to_int(weights[i] * inverse), 7);
  return scale;
}

bool pack_lane(Format format, const float* weights, int lane, const Block& block) {
  if (!std::isfinite(largest_magnitude(weights))) return false;
  if (format == Format::bf16) {
    for (int i = 0; i < kGroup; ++i) {
      const uint16_t value = float_to_bf16(weights[i]);
      std::memcpy(writable(bf16_at(block, lane, i)), &value, sizeof value);
    }
    return true;
  }
  int32_t levels[kGroup];
  const uint16_t scale =
      float_to_half((format == Format::q8 ? quantise_q8 : quantise_q4)(weights, levels));
  std::memcpy(writable(block.scales) + lane * sizeof scale, &scale, sizeof scale);
  uint8_t bytes[kGroup];
  for (int i = 0; i < kGroup; ++i) bytes[i] = uint8_t(levels[i] + weight_offset(format));
  if (format == Format::q4) {
    for (int i = 0; i < kGroup / 2; ++i) bytes[i] |= bytes[i + kGroup / 2] << 4;
  }
  for (int line = 0; line < block_lines(format); ++line) {
    std::memcpy(writable(line_of(format, block, line)) + lane * 4, bytes + line * 4, 4);
  }
  return std::isfinite(half_to_float(scale));
}

template <Format kFormat>
void unpack_lane(const Block& block, int lane, int count, float* weights) {
  if constexpr (kFormat == Format::bf16) {
    for (int i = 0; i < count; ++i) {
      weights[i] = bf16_to_float(read_unaligned<uint16_t>(bf16_at(block, lane, i)));
    }
  } else {
    const float scale = half_to_float(read_unaligned<uint16_t>(block.scales + lane * 2));
    for (int i = 0; i < count; ++i) {
      weights[i] = scale * float(stored_level<kFormat>(block, lane, i) - weight_offset(kFormat));
    }
  }
}

}  // namespace

bool pack(const Matrix& matrix, int first, int count, const float* weights, Pool& pool) {
  std::atomic<bool> representable{true};
  pool.run(padded(count) / kLanes, [&](int panel, int) {
    for (int input = 0; input < matrix.inputs; input += kGroup) {
      const Block block = block_at(matrix, first / kLanes + panel, input / kGroup);
      for (int lane = 0; lane < kLanes; ++lane) {
        const int row = panel * kLanes + lane;
        float group[kGroup] = {};
        if (row < count) {
          std::copy_n(weights + size_t(row) * matrix.inputs + input,
                      smaller(kGroup, matrix.inputs - input), group);
        }
        if (!pack_lane(matrix.format, group, lane, block)) representable = false;
      }
    }
  });
  return representable;
}

void unpack_row(const Matrix& matrix, int output, float* weights) {
  const auto unpack = matrix.format == Format::q8   ? unpack_lane<Format::q8>
                      : matrix.format == Format::q4 ? unpack_lane<Format::q4>
                                                    : unpack_lane<Format::bf16>;
  for (int input = 0; input < matrix.inputs; input += kGroup) {
    unpack(block_at(matrix, output / kLanes, input / kGroup), output % kLanes,
           smaller(kGroup, matrix.inputs - input), weights + input);
  }
}

}  // namespace forerun
