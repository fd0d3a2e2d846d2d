// The primitives that AVX2 and AVX-VNNI share, with two registers to a vector. simd/scalar.h
// documents them.
#pragma once

#include <immintrin.h>

#include "../rounding.h"

namespace forerun {
namespace {

// Tiles of six rows of one panel use 12 of the 16 registers for their sums. On Zen 3, other heights
// and widths of q4's tiles were within 2% or slower, and taller bf16 tiles were no faster.
constexpr int kRegisterCount = 16;
constexpr int kMaxScaledRows = 6;
constexpr int kMaxNarrowRows = 6;
constexpr int kMaxFloatRows = 6;
constexpr int kMaxAttentionRows = 6;
constexpr int kMaxPairedRows = 2;

using FloatReg = float __attribute__((vector_size(32)));
using IntReg = uint32_t __attribute__((vector_size(32)));

FORERUN_INLINE FloatReg broadcast(float value) { return _mm256_set1_ps(value); }
FORERUN_INLINE IntReg broadcast(uint32_t value) {
  return IntReg(_mm256_set1_epi32(int32_t(value)));
}
FORERUN_INLINE FloatReg fused_mul_add(FloatReg a, FloatReg b, FloatReg c) {
  return _mm256_fmadd_ps(a, b, c);
}
FORERUN_INLINE FloatReg maximum(FloatReg a, FloatReg b) { return _mm256_max_ps(a, b); }
FORERUN_INLINE FloatReg to_float_reg(IntReg words) { return _mm256_cvtepi32_ps(__m256i(words)); }

FORERUN_INLINE FloatReg read_halves(const uint8_t* from) {
  return _mm256_cvtph_ps(read_unaligned<__m128i>(from));
}
FORERUN_INLINE IntReg read_bytes(const uint8_t* from) {
  return IntReg(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
}
FORERUN_INLINE IntReg read_byte_pairs(const uint8_t* from) {
  return IntReg(_mm256_cvtepi8_epi16(read_unaligned<__m128i>(from)));
}

template <int kDistance>
FORERUN_INLINE FloatReg swapped_lanes(FloatReg floats) {
  if constexpr (kDistance == 4) return _mm256_permute2f128_ps(floats, floats, 1);
  return _mm256_permute_ps(floats, kDistance == 1 ? 0xb1 : 0x4e);
}

FORERUN_INLINE IntReg lookup_levels(const LevelTable& table, IntReg indices) {
  return IntReg(_mm256_shuffle_epi8(read_unaligned<__m256i>(table.bytes), __m256i(indices)));
}

FORERUN_INLINE IntReg arranged_pairs(IntReg pairs) { return pairs; }

FORERUN_INLINE IntReg pinned(IntReg sum) {
  asm volatile("" : "+x"(sum));
  return sum;
}

}  // namespace
}  // namespace forerun
