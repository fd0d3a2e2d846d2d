// What simd/pair_products.h needs, for AVX2.
#pragma once

#include "ymm.h"

namespace forerun {
namespace {

// On Zen 3, twice this was 3% slower, and four times was slower again.
constexpr int kPrefetchBytes = 1024, kPrefetchLevel = 1;

using Ints = __m256i;
constexpr int kRegisters = 2;

FORERUN_INLINE Ints broadcast(int32_t value) { return _mm256_set1_epi32(value); }
FORERUN_INLINE Ints multiply_bytes(Ints levels, Ints inputs) {
  return _mm256_maddubs_epi16(levels, inputs);
}
FORERUN_INLINE Ints multiply_shorts(Ints a, Ints b) { return _mm256_madd_epi16(a, b); }
FORERUN_INLINE Ints add_shorts(Ints a, Ints b) { return _mm256_add_epi16(a, b); }
FORERUN_INLINE Ints add_ints(Ints a, Ints b) { return _mm256_add_epi32(a, b); }

}  // namespace
}  // namespace forerun
