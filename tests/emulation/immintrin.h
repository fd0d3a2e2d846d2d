// Stands in for the compiler's header, so that the AVX-512 kernels run on an AVX2 processor.
#pragma GCC system_header
#include_next <immintrin.h>

#ifndef FORERUN_EMULATION
#define FORERUN_EMULATION
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// SIMDe 0.7 lacks these three conversions. Each is its 256-bit self on both halves.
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

#define FORERUN_BY_HALVES(Whole, Half, convert, value, ...)                         \
  emulation::joined<Whole>(convert(emulation::half_of<Half>(value, 0), ##__VA_ARGS__), \
                           convert(emulation::half_of<Half>(value, 1), ##__VA_ARGS__))
#undef _mm512_cvtepi32_ps
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#define _mm512_cvtepi32_ps(value) FORERUN_BY_HALVES(simde__m512, __m256i, _mm256_cvtepi32_ps, value)
#define _mm512_cvtph_ps(value) FORERUN_BY_HALVES(simde__m512, __m128i, _mm256_cvtph_ps, value)
#define _mm512_cvtps_ph(value, mode) FORERUN_BY_HALVES(__m256i, __m256, _mm256_cvtps_ph, value, mode)
#endif
