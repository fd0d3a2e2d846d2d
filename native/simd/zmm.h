// The primitives that AVX-512 has with or without VNNI. simd/scalar.h documents them.
#pragma once

#include <immintrin.h>

#include "../rounding.h"

namespace forerun {
namespace {

// For 1 to 7 rows on Zen 5, prefetching into L1 took 0.9 of the time of L2. On Zen 4, L2 took 0.7
// to 0.85 of the time of L1; bursts for each plane, 32 KiB ahead, or both caches were no faster. On
// Emerald Rapids, 2 to 32 KiB were all alike.
constexpr int kL1PrefetchBytes = 4096;
constexpr int kL2PrefetchBytes = 8192;

constexpr int kRegisterCount = 32;

using FloatReg = float __attribute__((vector_size(64)));
using IntReg = uint32_t __attribute__((vector_size(64)));

FORERUN_INLINE __m512i native(IntReg words) { return bits_as<__m512i>(words); }

FORERUN_INLINE FloatReg broadcast(float value) { return _mm512_set1_ps(value); }
FORERUN_INLINE IntReg broadcast(uint32_t value) {
  return IntReg(_mm512_set1_epi32(int32_t(value)));
}
FORERUN_INLINE FloatReg fused_mul_add(FloatReg a, FloatReg b, FloatReg c) {
  return _mm512_fmadd_ps(a, b, c);
}
FORERUN_INLINE FloatReg maximum(FloatReg a, FloatReg b) { return _mm512_max_ps(a, b); }
FORERUN_INLINE FloatReg to_float_reg(IntReg words) { return _mm512_cvtepi32_ps(native(words)); }

FORERUN_INLINE FloatReg read_halves(const uint8_t* from) {
  return _mm512_cvtph_ps(read_unaligned<__m256i>(from));
}
FORERUN_INLINE IntReg read_bytes(const uint8_t* from) {
  return IntReg(_mm512_cvtepi8_epi32(read_unaligned<__m128i>(from)));
}
FORERUN_INLINE IntReg read_byte_pairs(const uint8_t* from) {
  return IntReg(_mm512_cvtepi8_epi16(read_unaligned<__m256i>(from)));
}

template <int kDistance>
FORERUN_INLINE FloatReg swapped_lanes(FloatReg floats) {
  constexpr IntReg kNumbers = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return _mm512_permutexvar_ps(native(kNumbers ^ kDistance), floats);
}

FORERUN_INLINE IntReg lookup_levels(const LevelTable& table, IntReg indices) {
  return IntReg(_mm512_shuffle_epi8(read_unaligned<__m512i>(table.bytes), native(indices)));
}

FORERUN_INLINE IntReg arranged_pairs(IntReg pairs) { return pairs; }

FORERUN_INLINE IntReg pinned(IntReg sum) {
#if !defined(FORERUN_EMULATE)
  asm volatile("" : "+v"(sum));
#endif
  return sum;
}

}  // namespace
}  // namespace forerun
