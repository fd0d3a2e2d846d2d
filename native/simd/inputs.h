// One group of one row's activations, as the matrix tiles read it.
#pragma once

#include "../rounding.h"

#define FORERUN_INLINE inline __attribute__((always_inline))
// Tiles live in registers only if every loop over them is unrolled.
#define FORERUN_UNROLL _Pragma("GCC unroll 32")

namespace forerun {
namespace {

struct FloatGroup {
  float values[kGroup];

  void set(const float* from) { std::memcpy(values, from, sizeof values); }
};

template <Format kFormat>
struct ByteGroup {
  int8_t levels[kGroup];
  float scale;
  int32_t start;  // a dot product with offset weights comes out right if it starts from here

  void set(const float* __restrict from) {
    scale = largest_magnitude(from) / 127;
    const float inverse = scale > 1e-30f ? 1 / scale : 0;
    int32_t sum = 0;
    for (int i = 0; i < kGroup; ++i) {
      levels[i] = int8_t(round_to_int(from[i] * inverse));
      sum += levels[i];
    }
    start = -weight_offset(kFormat) * sum;
  }

  int32_t quad(int index) const { return read_unaligned<int32_t>(levels + index * 4); }
};

}  // namespace
}  // namespace forerun
