// Integer products for AVX-VNNI: AVX-512's dot product of bytes, on AVX2's registers.
#pragma once

#include "ymm.h"

namespace forerun {
namespace {

// As for AVX-512. On Zen 4, 1 to 4 rows of q8 took 0.85 to 0.9 of the time that AVX2's values gave.
constexpr int kPrefetchBytes = 8192, kPrefetchLevel = 2;

template <int kPart, int kRows, Format kFormat>
FORERUN_INLINE void dot(const Block& block, const ByteGroup<kFormat>* inputs,
                        Floats (&dots)[kRows]) {
  __m256i sums[kRows][2];
  FORERUN_UNROLL
  for (int step = 0; step < kQuadsPerPart<kFormat>; ++step) {
    const int quad = quad_at(kFormat, kPart, step);
    const __m256i levels[2] = {load_register<kFormat>(block, quad, 0),
                               load_register<kFormat>(block, quad, 1)};
    FORERUN_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const __m256i input = _mm256_set1_epi32(inputs[row].quad(quad));
      FORERUN_UNROLL
      for (int half = 0; half < 2; ++half) {
        const __m256i before = step ? sums[row][half] : _mm256_set1_epi32(inputs[row].start(kPart));
        sums[row][half] = _mm256_dpbusd_avx_epi32(before, levels[half], input);
      }
    }
  }
  to_floats(sums, dots);
}

}  // namespace
}  // namespace forerun
