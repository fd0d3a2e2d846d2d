// Integer products for AVX-512 without VNNI.
#pragma once

#include "zmm.h"

namespace forerun {
namespace {

// Beside the sums, a tile holds two quads of each panel and the 16-bit sums not yet widened.
constexpr int kMaxWideRows = 10;
constexpr int kMaxScaledRows = 6;
constexpr int kMaxNarrowRows = 6;
constexpr int kMaxNarrowByteRows = 6;
constexpr int kMaxFloatRows = 12;
constexpr int kMaxAttentionRows = 12;
constexpr int kMaxPairedRows = 12;

FORERUN_INLINE IntReg multiply_bytes(IntReg levels, IntReg inputs) {
  return IntReg(_mm512_maddubs_epi16(native(levels), native(inputs)));
}
FORERUN_INLINE IntReg multiply_shorts(IntReg a, IntReg b) {
  return IntReg(_mm512_madd_epi16(native(a), native(b)));
}

}  // namespace
}  // namespace forerun

#include "pair_products.h"
