// What simd/pair_products.h needs, for AVX-512 without VNNI.
#pragma once

#include "zmm.h"

namespace forerun {
namespace {

using Ints = __m512i;
constexpr int kRegisters = 1;

FORERUN_INLINE Ints broadcast(int32_t value) { return _mm512_set1_epi32(value); }
FORERUN_INLINE Ints multiply_bytes(Ints levels, Ints inputs) {
  return _mm512_maddubs_epi16(levels, inputs);
}
FORERUN_INLINE Ints multiply_shorts(Ints a, Ints b) { return _mm512_madd_epi16(a, b); }
FORERUN_INLINE Ints add_shorts(Ints a, Ints b) { return _mm512_add_epi16(a, b); }
FORERUN_INLINE Ints add_ints(Ints a, Ints b) { return _mm512_add_epi32(a, b); }

template <Format kFormat>
FORERUN_INLINE Ints load_register(const Block& block, int quad, int) {
  return bits_as<Ints>(load_levels<kFormat, Words>(block, quad, 0));
}

template <int kRows>
FORERUN_INLINE void to_floats(const Ints (&sums)[kRows][1], Floats (&dots)[kRows]) {
  FORERUN_UNROLL
  for (int row = 0; row < kRows; ++row) dots[row] = _mm512_cvtepi32_ps(sums[row][0]);
}

// Stops the compiler from regrouping a running integer sum into a tree, which spills registers.
FORERUN_INLINE Ints pinned(Ints sum) {
#if !defined(FORERUN_EMULATE)
  asm volatile("" : "+v"(sum));
#endif
  return sum;
}

}  // namespace
}  // namespace forerun
