// The vector primitives for AVX2, two registers to a vector. simd/scalar.h says what each computes.
#pragma once

#include <immintrin.h>

#include "inputs.h"

namespace forerun {
namespace {

// On Zen 2, twice this was a tenth slower for one row.
constexpr int kPrefetchBytes = 2048;

// What fits in 16 registers.
constexpr int kQ8Rows = 5;
constexpr int kQ4Rows = 4;
constexpr int kBf16Rows = 3;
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

// Stops the compiler from regrouping a running integer sum into a tree, which spills registers.
FORERUN_INLINE __m256i pinned(__m256i sum) {
  asm volatile("" : "+x"(sum));
  return sum;
}

FORERUN_INLINE __m256i widened(__m256i pairs) {
  return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

// A group's sixteen products of at most 15 * 127 fit in 16 bits, so they are widened only once.
template <int kRows>
FORERUN_INLINE void dot(const Block& block, const ByteGroup<Format::q4>* inputs,
                        Floats (&dots)[kRows]) {
  __m256i sums[kRows][2];
  FORERUN_UNROLL
  for (int quad = 0; quad < kQuads; ++quad) {
    __m256i levels[2];
    FORERUN_UNROLL
    for (int half = 0; half < 2; ++half) {
      const __m256i bytes = load_bytes(line_of(Format::q4, block, quad / 2) + half * 32);
      levels[half] =
          _mm256_and_si256(quad % 2 ? _mm256_srli_epi16(bytes, 4) : bytes, _mm256_set1_epi8(15));
    }
    FORERUN_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const __m256i input = _mm256_set1_epi32(inputs[row].quad(quad / 2 + quad % 2 * 4));
      FORERUN_UNROLL
      for (int half = 0; half < 2; ++half) {
        const __m256i pairs = _mm256_maddubs_epi16(levels[half], input);
        sums[row][half] = pinned(quad ? _mm256_add_epi16(sums[row][half], pairs) : pairs);
      }
    }
  }
  FORERUN_UNROLL
  for (int row = 0; row < kRows; ++row) {
    const __m256i start = _mm256_set1_epi32(inputs[row].start);
    dots[row] = {_mm256_cvtepi32_ps(_mm256_add_epi32(widened(sums[row][0]), start)),
                 _mm256_cvtepi32_ps(_mm256_add_epi32(widened(sums[row][1]), start))};
  }
}

// vpmaddubsw would saturate on offset weights, so it gets their magnitudes, and their signs move to
// the inputs. Winograd's inner product halves the multiplications, which bound this on Zen 2, but
// measured no faster there.
template <int kRows>
FORERUN_INLINE void dot(const Block& block, const ByteGroup<Format::q8>* inputs,
                        Floats (&dots)[kRows]) {
  __m256i sums[kRows][2];
  FORERUN_UNROLL
  for (int quad = 0; quad < kQuads; ++quad) {
    FORERUN_UNROLL
    for (int half = 0; half < 2; ++half) {
      const __m256i levels = _mm256_xor_si256(
          load_bytes(line_of(Format::q8, block, quad) + half * 32), _mm256_set1_epi8(-128));
      const __m256i magnitudes = _mm256_abs_epi8(levels);
      FORERUN_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const __m256i input = _mm256_sign_epi8(_mm256_set1_epi32(inputs[row].quad(quad)), levels);
        const __m256i quads = widened(_mm256_maddubs_epi16(magnitudes, input));
        sums[row][half] = pinned(quad ? _mm256_add_epi32(sums[row][half], quads) : quads);
      }
    }
  }
  FORERUN_UNROLL
  for (int row = 0; row < kRows; ++row) {
    dots[row] = {_mm256_cvtepi32_ps(sums[row][0]), _mm256_cvtepi32_ps(sums[row][1])};
  }
}

}  // namespace
}  // namespace forerun
