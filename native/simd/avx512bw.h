// Integer products for AVX-512 without VNNI.
#pragma once

#include "zmm.h"

namespace forerun {
namespace {

// Beside the sums, a tile holds two quads of each panel and what it has yet to widen.
constexpr int kWideRows = 10, kScaledRows = 6, kNarrowRows = 6, kNarrowByteRows = 6,
              kFloatRows = 12;
constexpr int kAttentionRows = 12, kPairedRows = 12;

FORERUN_INLINE Words multiply_bytes(Words levels, Words inputs) {
  return Words(_mm512_maddubs_epi16(native(levels), native(inputs)));
}
FORERUN_INLINE Words multiply_shorts(Words a, Words b) {
  return Words(_mm512_madd_epi16(native(a), native(b)));
}

}  // namespace
}  // namespace forerun

#include "pair_products.h"
