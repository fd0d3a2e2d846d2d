// What AVX-512 has with VNNI and without. simd/scalar.h says what each primitive computes.
#pragma once

#include <immintrin.h>

#include "../rounding.h"

namespace forerun {
namespace {

// On Zen 5, 1 to 7 rows took 0.9 of the time with the first that they took with the second. On Zen
// 4 it was the other way round, at 0.7 to 0.85. On Emerald Rapids, 2 to 32 KiB were all alike.
constexpr int kPrefetchBytes = 4096, kFarPrefetchBytes = 8192;

constexpr int kRegisterCount = 32;

using Reals = float __attribute__((vector_size(64)));
using Words = uint32_t __attribute__((vector_size(64)));

FORERUN_INLINE __m512i native(Words words) { return bits_as<__m512i>(words); }

FORERUN_INLINE Reals broadcast(float value) { return _mm512_set1_ps(value); }
FORERUN_INLINE Words broadcast(uint32_t value) { return Words(_mm512_set1_epi32(int32_t(value))); }
FORERUN_INLINE Reals fused(Reals a, Reals b, Reals c) { return _mm512_fmadd_ps(a, b, c); }
FORERUN_INLINE Reals most(Reals a, Reals b) { return _mm512_max_ps(a, b); }
FORERUN_INLINE Reals to_reals(Words words) { return _mm512_cvtepi32_ps(native(words)); }

FORERUN_INLINE Reals read_halves(const uint8_t* from) {
  return _mm512_cvtph_ps(read_unaligned<__m256i>(from));
}
FORERUN_INLINE Words read_bytes(const uint8_t* from) {
  return Words(_mm512_cvtepi8_epi32(read_unaligned<__m128i>(from)));
}
FORERUN_INLINE Words read_byte_pairs(const uint8_t* from) {
  return Words(_mm512_cvtepi8_epi16(read_unaligned<__m256i>(from)));
}

template <int kDistance>
FORERUN_INLINE Reals swapped_lanes(Reals reals) {
  constexpr Words kNumbers = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return _mm512_permutexvar_ps(native(kNumbers ^ kDistance), reals);
}

FORERUN_INLINE Words looked_up(const Levels& table, Words places) {
  return Words(_mm512_shuffle_epi8(read_unaligned<__m512i>(table.bytes), native(places)));
}

FORERUN_INLINE Words arranged_pairs(Words pairs) { return pairs; }

// Stops the compiler from regrouping a running integer sum into a tree, which spills registers.
FORERUN_INLINE Words pinned(Words sum) {
#if !defined(FORERUN_EMULATE)
  asm volatile("" : "+v"(sum));
#endif
  return sum;
}

}  // namespace
}  // namespace forerun
