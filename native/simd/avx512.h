// Integer products for AVX-512 with VNNI, its dot product of bytes.
#pragma once

#include "zmm.h"

namespace forerun {
namespace {

// GCC gives the broadcast an instruction of its own. On Emerald Rapids, 16 rows in cache took 0.8
// to 0.9 of the time with it folded in.
template <class Input>
FORERUN_INLINE __m512i add_products(__m512i sums, __m512i levels, const Input& input, int quad) {
#if defined(__clang__) || defined(FORERUN_EMULATE)
  return _mm512_dpbusd_epi32(sums, levels, _mm512_set1_epi32(input.quad(quad)));
#else
  const auto& bytes = *reinterpret_cast<const int8_t (*)[4]>(input.levels + quad * 4);
  asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sums) : "v"(levels), "m"(bytes));
  return sums;
#endif
}

template <int kPart, int kRows, Format kFormat>
FORERUN_INLINE void dot(const Block& block, const ByteGroup<kFormat>* inputs,
                        Floats (&dots)[kRows]) {
  __m512i sums[kRows];
  FORERUN_UNROLL
  for (int row = 0; row < kRows; ++row) sums[row] = _mm512_set1_epi32(inputs[row].start(kPart));
  FORERUN_UNROLL
  for (int step = 0; step < kQuadsPerPart<kFormat>; ++step) {
    const int quad = quad_at(kFormat, kPart, step);
    const __m512i levels = bits_as<__m512i>(load_levels<kFormat, Words>(block, quad, 0));
    FORERUN_UNROLL
    for (int row = 0; row < kRows; ++row) {
      sums[row] = add_products(sums[row], levels, inputs[row], quad);
    }
  }
  FORERUN_UNROLL
  for (int row = 0; row < kRows; ++row) dots[row] = _mm512_cvtepi32_ps(sums[row]);
}

}  // namespace
}  // namespace forerun
