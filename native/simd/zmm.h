// What AVX-512 has with VNNI and without. simd/scalar.h says what each primitive computes.
#pragma once

#include <immintrin.h>

#include "inputs.h"

namespace forerun {
namespace {

// On Zen 4, a pass of 1 to 8 rows took 0.7 to 0.85 of the time that it took with 4 KiB into the
// first cache, and twice as far was slower on small matrices. On Emerald Rapids, 2 to 32 KiB into
// either cache were all alike.
constexpr int kPrefetchBytes = 8192, kPrefetchLevel = 2;

// Each row of a tile holds two of the 32 registers.
constexpr int kQ8Rows = 12;
constexpr int kNarrowRows = 12;
constexpr int kFloatRows = 12;
constexpr int kAttentionRows = 12;
constexpr int kWideAttentionRows = 12;

using Floats = __m512;

FORERUN_INLINE Floats splat(float value) { return _mm512_set1_ps(value); }
FORERUN_INLINE Floats load(const float* from) { return _mm512_loadu_ps(from); }
FORERUN_INLINE void store(Floats values, float* to) { _mm512_storeu_ps(to, values); }
FORERUN_INLINE Floats add(Floats a, Floats b) { return _mm512_add_ps(a, b); }
FORERUN_INLINE Floats mul(Floats a, Floats b) { return _mm512_mul_ps(a, b); }
FORERUN_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

FORERUN_INLINE Floats load_halves(const void* from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(static_cast<const __m256i*>(from)));
}
FORERUN_INLINE void store_halves(Floats values, uint16_t* to) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
FORERUN_INLINE Floats load_even_bf16(const uint8_t* pairs) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_loadu_si512(pairs), 16));
}
FORERUN_INLINE Floats load_odd_bf16(const uint8_t* pairs) {
  return _mm512_castsi512_ps(
      _mm512_and_si512(_mm512_loadu_si512(pairs), _mm512_set1_epi32(int32_t(0xffff0000))));
}

FORERUN_INLINE Floats load_int8(const uint8_t* from) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(read_unaligned<__m128i>(from)));
}

FORERUN_INLINE Floats load_powers(const uint8_t* exponents) {
  const __m512i fields = _mm512_cvtepi8_epi32(read_unaligned<__m128i>(exponents));
  return _mm512_castsi512_ps(_mm512_srli_epi32(_mm512_slli_epi32(fields, 24), 1));
}

using Words = uint32_t __attribute__((vector_size(64)));

template <>
struct LookUp<64> {
  static FORERUN_INLINE Words apply(const Levels& table, Words places) {
    return bits_as<Words>(
        _mm512_shuffle_epi8(_mm512_loadu_si512(table.bytes), bits_as<__m512i>(places)));
  }
};

}  // namespace
}  // namespace forerun
