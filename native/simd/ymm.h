// What AVX2 and AVX-VNNI share, two registers to a vector. simd/scalar.h says what each computes.
#pragma once

#include <immintrin.h>

#include "../rounding.h"

namespace forerun {
namespace {

// Six rows of one panel have 12 of the 16 registers for their sums.
constexpr int kRegisterCount = 16;
constexpr int kScaledRows = 6, kNarrowRows = 6, kFloatRows = 6;
constexpr int kAttentionRows = 6, kPairedRows = 2;

using Reals = float __attribute__((vector_size(32)));
using Words = uint32_t __attribute__((vector_size(32)));

FORERUN_INLINE Reals broadcast(float value) { return _mm256_set1_ps(value); }
FORERUN_INLINE Words broadcast(uint32_t value) { return Words(_mm256_set1_epi32(int32_t(value))); }
FORERUN_INLINE Reals fused(Reals a, Reals b, Reals c) { return _mm256_fmadd_ps(a, b, c); }
FORERUN_INLINE Reals most(Reals a, Reals b) { return _mm256_max_ps(a, b); }
FORERUN_INLINE Reals to_reals(Words words) { return _mm256_cvtepi32_ps(__m256i(words)); }

FORERUN_INLINE Reals read_halves(const uint8_t* from) {
  return _mm256_cvtph_ps(read_unaligned<__m128i>(from));
}
FORERUN_INLINE Words read_bytes(const uint8_t* from) {
  return Words(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
}
FORERUN_INLINE Words read_byte_pairs(const uint8_t* from) {
  return Words(_mm256_cvtepi8_epi16(read_unaligned<__m128i>(from)));
}

template <int kDistance>
FORERUN_INLINE Reals swapped_lanes(Reals reals) {
  if constexpr (kDistance == 4) return _mm256_permute2f128_ps(reals, reals, 1);
  return _mm256_permute_ps(reals, kDistance == 1 ? 0xb1 : 0x4e);
}

FORERUN_INLINE Words looked_up(const Levels& table, Words places) {
  return Words(_mm256_shuffle_epi8(read_unaligned<__m256i>(table.bytes), __m256i(places)));
}

FORERUN_INLINE Words arranged_pairs(Words pairs) { return pairs; }

// Stops the compiler from regrouping a running integer sum into a tree, which spills registers.
FORERUN_INLINE Words pinned(Words sum) {
  asm volatile("" : "+x"(sum));
  return sum;
}

}  // namespace
}  // namespace forerun
