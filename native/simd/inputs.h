// One group of activations and of weights, as the matrix tiles read them.
#pragma once

#include "../rounding.h"

#define FORERUN_INLINE inline __attribute__((always_inline))
// Tiles live in registers only if every loop over them is unrolled.
#define FORERUN_UNROLL _Pragma("GCC unroll 32")
// A short loop that is unrolled first is never vectorised.
#define FORERUN_VECTORISE _Pragma("GCC unroll 1")

namespace forerun {
namespace {

struct FloatGroup {
  float values[kGroup];

  void set(const float* from) { std::memcpy(values, from, sizeof values); }
};

// An input is scale * level.
template <Format kFormat>
struct ByteGroup {
  static constexpr Format kWeights = kFormat;
  static constexpr int kParts = scales_per_group(kFormat);

  int8_t levels[kGroup];
  float scale;
  union {
    int32_t starts[kParts];  // a product with stored levels comes out right if it starts from here
    float total;             // instead, for the weights' offsets to multiply
  };

  void set(const float* __restrict from) {
    scale = largest_magnitude(from) / 127;
    const float inverse = scale > 1e-30f ? 1 / scale : 0;
    for (int part = 0; part < kParts; ++part) {
      int32_t sum = 0;
      for (int i = part * kGroup / kParts; i < (part + 1) * kGroup / kParts; ++i) {
        levels[i] = int8_t(round_to_int(from[i] * inverse));
        sum += levels[i];
      }
      if constexpr (has_offsets(kFormat)) {
        total = scale * float(sum);
      } else {
        starts[part] = -zero_level(kFormat) * sum;
      }
    }
  }

  FORERUN_INLINE int32_t start(int part) const { return has_offsets(kFormat) ? 0 : starts[part]; }
  FORERUN_INLINE int32_t value(int input) const { return levels[input]; }
  FORERUN_INLINE int32_t quad(int index) const {
    return read_unaligned<int32_t>(levels + index * 4);
  }
};

// Each part of a group has a scale of its own. Quads that share a line come one after the other.
template <Format kFormat>
constexpr int kQuadsPerPart = kQuads / scales_per_group(kFormat);

constexpr int quad_at(Format format, int part, int step) {
  if (bits(format) == 8 || scales_per_group(format) > 1) return part * kQuads / 2 + step;
  return step / 2 + step % 2 * 4;
}

// Each instruction set has one, by its vectors' size. `apply` replaces each byte with its level.
template <size_t kBytes>
struct LookUp;

// The stored levels of one quad of inputs. `Lanes` is uint32_t or a vector of them.
template <Format kFormat, class Lanes>
FORERUN_INLINE Lanes load_levels(const Block& block, int quad, int first_lane) {
  constexpr uint32_t kEachByte = 0x01010101;
  const int line = quad % block_lines(kFormat);
  Lanes levels = read_unaligned<Lanes>(line_of(kFormat, block, line) + first_lane * 4);
  if constexpr (bits(kFormat) < 8) levels = levels >> (quad / 4 * 4) & 15 * kEachByte;
  if constexpr (high_lines(kFormat) > 0) {
    const Lanes high = read_unaligned<Lanes>(high_line_of(kFormat, block, quad) + first_lane * 4);
    const int shift = high_shift(kFormat, quad);
    levels |= (shift < 4 ? high << (4 - shift) : high >> (shift - 4)) &
              ((1u << bits(kFormat)) - 16) * kEachByte;
  }
  if constexpr (has_table(kFormat)) return LookUp<sizeof(Lanes)>::apply(table_of(kFormat), levels);
  return levels;
}

}  // namespace
}  // namespace forerun
