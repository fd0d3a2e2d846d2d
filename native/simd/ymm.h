// What AVX2 and AVX-VNNI share, two registers to a vector. simd/scalar.h says what each computes.
#pragma once

#include <immintrin.h>

#include "inputs.h"

namespace forerun {
namespace {

// These spill a few of the 16 registers, which costs less than a second sweep over the weights. On
// Zen 3, eight rows were slower on prompts.
constexpr int kQ8Rows = 6;
constexpr int kNarrowRows = 6;
// What fits in the registers.
constexpr int kFloatRows = 3;
constexpr int kAttentionRows = 6;
constexpr int kWideAttentionRows = 2;

struct Floats {
  __m256 low, high;
};

FORERUN_INLINE __m256i load_bytes(const uint8_t* from) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
}

FORERUN_INLINE Floats splat(float value) { return {_mm256_set1_ps(value), _mm256_set1_ps(value)}; }
FORERUN_INLINE Floats load(const float* from) {
  return {_mm256_loadu_ps(from), _mm256_loadu_ps(from + 8)};
}
FORERUN_INLINE void store(Floats values, float* to) {
  _mm256_storeu_ps(to, values.low);
  _mm256_storeu_ps(to + 8, values.high);
}
FORERUN_INLINE Floats add(Floats a, Floats b) {
  return {_mm256_add_ps(a.low, b.low), _mm256_add_ps(a.high, b.high)};
}
FORERUN_INLINE Floats mul(Floats a, Floats b) {
  return {_mm256_mul_ps(a.low, b.low), _mm256_mul_ps(a.high, b.high)};
}
FORERUN_INLINE Floats mul_add(Floats a, Floats b, Floats c) {
  return {_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}

FORERUN_INLINE Floats load_halves(const void* from) {
  const auto* halves = static_cast<const __m128i*>(from);
  return {_mm256_cvtph_ps(_mm_loadu_si128(halves)), _mm256_cvtph_ps(_mm_loadu_si128(halves + 1))};
}
FORERUN_INLINE void store_halves(Floats values, uint16_t* to) {
  auto* halves = reinterpret_cast<__m128i*>(to);
  _mm_storeu_si128(halves, _mm256_cvtps_ph(values.low, _MM_FROUND_TO_NEAREST_INT));
  _mm_storeu_si128(halves + 1, _mm256_cvtps_ph(values.high, _MM_FROUND_TO_NEAREST_INT));
}
FORERUN_INLINE Floats load_even_bf16(const uint8_t* pairs) {
  return {_mm256_castsi256_ps(_mm256_slli_epi32(load_bytes(pairs), 16)),
          _mm256_castsi256_ps(_mm256_slli_epi32(load_bytes(pairs + 32), 16))};
}
FORERUN_INLINE Floats load_odd_bf16(const uint8_t* pairs) {
  const __m256i mask = _mm256_set1_epi32(int32_t(0xffff0000));
  return {_mm256_castsi256_ps(_mm256_and_si256(load_bytes(pairs), mask)),
          _mm256_castsi256_ps(_mm256_and_si256(load_bytes(pairs + 32), mask))};
}

FORERUN_INLINE Floats load_int8(const uint8_t* from) {
  const auto eight = [](const uint8_t* bytes) {
    return _mm256_cvtepi32_ps(
        _mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(bytes))));
  };
  return {eight(from), eight(from + 8)};
}

FORERUN_INLINE Floats load_powers(const uint8_t* exponents) {
  const auto eight = [](const uint8_t* bytes) {
    const __m128i fields = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(bytes));
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu8_epi32(fields), 23));
  };
  return {eight(exponents), eight(exponents + 8)};
}

using Words = uint32_t __attribute__((vector_size(32)));

template <>
struct LookUp<32> {
  static FORERUN_INLINE Words apply(const Levels& table, Words places) {
    return Words(_mm256_shuffle_epi8(load_bytes(table.bytes), __m256i(places)));
  }
};

template <Format kFormat>
FORERUN_INLINE __m256i load_register(const Block& block, int quad, int half) {
  return __m256i(load_levels<kFormat, Words>(block, quad, half * 8));
}

template <int kRows>
FORERUN_INLINE void to_floats(const __m256i (&sums)[kRows][2], Floats (&dots)[kRows]) {
  FORERUN_UNROLL
  for (int row = 0; row < kRows; ++row) {
    dots[row] = {_mm256_cvtepi32_ps(sums[row][0]), _mm256_cvtepi32_ps(sums[row][1])};
  }
}

// Stops the compiler from regrouping a running integer sum into a tree, which spills registers.
FORERUN_INLINE __m256i pinned(__m256i sum) {
  asm volatile("" : "+x"(sum));
  return sum;
}

}  // namespace
}  // namespace forerun
