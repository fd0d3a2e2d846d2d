// Integer products for AVX2.
#pragma once

#include "ymm.h"

namespace forerun {
namespace {

// On Zen 3, twice this distance was 3% slower, and four times was slower again.
constexpr int kL1PrefetchBytes = 1024;
constexpr int kL2PrefetchBytes = 0;
// 8-bit levels need more registers beside the sums. Six rows took 1.05 to 1.1 times as long on
// Zen 5.
constexpr int kMaxWideRows = 4;
constexpr int kMaxNarrowByteRows = 4;

FORERUN_INLINE IntReg multiply_bytes(IntReg levels, IntReg inputs) {
  return IntReg(_mm256_maddubs_epi16(__m256i(levels), __m256i(inputs)));
}
FORERUN_INLINE IntReg multiply_shorts(IntReg a, IntReg b) {
  return IntReg(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

}  // namespace
}  // namespace forerun

#include "pair_products.h"
