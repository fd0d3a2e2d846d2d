// Stands in for the compiler's header, so that the VNNI kernels run on an AVX2 processor.
#pragma GCC system_header
#include_next <immintrin.h>

#ifndef FORERUN_EMULATION
#define FORERUN_EMULATION
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// SIMDe 0.7 lacks these conversions. Each one applies the 256-bit intrinsic to both halves.
namespace emulation {

template <class Half, class Whole>
static Half half_of(Whole whole, int index) {
  Half halves[2];
  __builtin_memcpy(halves, &whole, sizeof whole);
  return halves[index];
}

template <class Whole, class Half>
static Whole joined(Half low, Half high) {
  const Half halves[2] = {low, high};
  Whole whole;
  __builtin_memcpy(&whole, halves, sizeof whole);
  return whole;
}

}  // namespace emulation

#define FORERUN_BY_HALVES(Whole, Half, convert, value)                  \
  emulation::joined<Whole>(convert(emulation::half_of<Half>(value, 0)), \
                           convert(emulation::half_of<Half>(value, 1)))
#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#undef _mm256_dpwssd_avx_epi32
#undef _mm512_dpwssd_epi32
#define _mm256_dpwssd_avx_epi32(sums, a, b) _mm256_add_epi32(sums, _mm256_madd_epi16(a, b))
#define _mm512_dpwssd_epi32(sums, a, b) _mm512_add_epi32(sums, simde_mm512_madd_epi16(a, b))
#undef _mm512_cvtepi8_epi32
#define _mm512_cvtepi8_epi32(bytes)                            \
  emulation::joined<simde__m512i>(_mm256_cvtepi8_epi32(bytes), \
                                  _mm256_cvtepi8_epi32(_mm_srli_si128(bytes, 8)))
#undef _mm512_cvtepi32_ps
#undef _mm512_cvtph_ps
#define _mm512_cvtepi32_ps(value) FORERUN_BY_HALVES(simde__m512, __m256i, _mm256_cvtepi32_ps, value)
#define _mm512_cvtph_ps(value) FORERUN_BY_HALVES(simde__m512, __m128i, _mm256_cvtph_ps, value)
// SIMDe 0.7 gives this alias the arguments of the masked form.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#endif
