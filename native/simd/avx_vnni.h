// Integer products for AVX-VNNI: AVX-512's dot products, on AVX2's registers.
#pragma once

#include "ymm.h"

namespace forerun {
namespace {

constexpr int kL1PrefetchBytes = 4096;
constexpr int kL2PrefetchBytes = 0;
constexpr int kMaxWideRows = 6;
constexpr int kMaxNarrowByteRows = 6;
constexpr bool kFoldsInTiles = false;  // too few registers: 1.1 times as long on Zen 5
constexpr int kMinUnpackedRows = 13;
constexpr bool kSignedLevels = false;

// Inline assembly, for the reasons that simd/avx512.h gives.
#if defined(FORERUN_EMULATE)
#define FORERUN_DOT(name, sums, a, b) \
  sums = IntReg(_mm256_##name##_avx_epi32(__m256i(sums), __m256i(a), __m256i(b)))
#else
#define FORERUN_DOT(name, sums, a, b) \
  asm volatile("%{vex%} vp" #name " %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b))
#endif

}  // namespace
}  // namespace forerun

#include "vnni.h"
