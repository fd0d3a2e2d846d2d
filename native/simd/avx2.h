// Integer products for AVX2.
#pragma once

#include "ymm.h"

namespace forerun {
namespace {

// On Zen 3, twice this was 3% slower, and four times was slower again.
constexpr int kPrefetchBytes = 1024, kFarPrefetchBytes = 0;
// Whole bytes need more registers beside the sums. On Zen 5, six rows took 1.05 to 1.1 times as
// long.
constexpr int kWideRows = 4, kNarrowByteRows = 4;

FORERUN_INLINE Words multiply_bytes(Words levels, Words inputs) {
  return Words(_mm256_maddubs_epi16(__m256i(levels), __m256i(inputs)));
}
FORERUN_INLINE Words multiply_shorts(Words a, Words b) {
  return Words(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

}  // namespace
}  // namespace forerun

#include "pair_products.h"
