// What Arm's kernels share, four registers to a vector.
// simd/scalar.h says what each one computes.
#pragma once

#include <arm_neon.h>

#include "../rounding.h"

namespace forerun {
namespace {

// None of these has been tuned on an Arm processor.
constexpr int kRegisterCount = 32;
constexpr int kPrefetchBytes = 2048, kFarPrefetchBytes = 0;
constexpr int kWideRows = 6, kScaledRows = 6, kNarrowRows = 6, kNarrowByteRows = 6, kFloatRows = 6;
constexpr int kAttentionRows = 6, kPairedRows = 2;
constexpr bool kFoldsInTiles = false;
constexpr int kFewestUnpackedRows = 13;
constexpr bool kSignedLevels = true;

using Reals = float32x4_t;
using Words = uint32x4_t;

FORERUN_INLINE Reals broadcast(float value) { return vdupq_n_f32(value); }
FORERUN_INLINE Words broadcast(uint32_t value) { return vdupq_n_u32(value); }
FORERUN_INLINE Reals fused(Reals a, Reals b, Reals c) { return vfmaq_f32(c, a, b); }
FORERUN_INLINE Reals most(Reals a, Reals b) { return vmaxq_f32(a, b); }
FORERUN_INLINE Reals to_reals(Words words) { return vcvtq_f32_s32(vreinterpretq_s32_u32(words)); }

FORERUN_INLINE Reals read_halves(const uint8_t* from) {
  return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from)));
}
FORERUN_INLINE Words read_bytes(const uint8_t* from) {
  const int8x8_t bytes = vreinterpret_s8_u32(vdup_n_u32(read_unaligned<uint32_t>(from)));
  return vreinterpretq_u32_s32(vmovl_s16(vget_low_s16(vmovl_s8(bytes))));
}
FORERUN_INLINE Words read_byte_pairs(const uint8_t* from) {
  return vreinterpretq_u32_s16(vmovl_s8(vreinterpret_s8_u8(vld1_u8(from))));
}

template <int kDistance>
FORERUN_INLINE Reals swapped_lanes(Reals reals) {
  return kDistance == 1 ? vrev64q_f32(reals) : vextq_f32(reals, reals, 2);
}

FORERUN_INLINE Words looked_up(const Levels& table, Words places) {
  return vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table.bytes), vreinterpretq_u8_u32(places)));
}

// The first number of each pair goes to the register's lower half, and the second to its upper.
FORERUN_INLINE Words arranged_pairs(Words pairs) {
  return vreinterpretq_u32_u16(vshrn_high_n_u32(vmovn_u32(pairs), pairs, 16));
}
FORERUN_INLINE Words add_pair_products(Words sums, Words right, const int16_t* left) {
  const int16x8_t numbers = vreinterpretq_s16_u32(right);
  const int16x4_t pair = vreinterpret_s16_u32(vdup_n_u32(read_unaligned<uint32_t>(left)));
  const int32x4_t half =
      vmlal_lane_s16(vreinterpretq_s32_u32(sums), vget_low_s16(numbers), pair, 0);
  return vreinterpretq_u32_s32(vmlal_high_lane_s16(half, numbers, pair, 1));
}

FORERUN_INLINE Words add_byte_products(Words sums, Words levels, Words inputs) {
  return vreinterpretq_u32_s32(vdotq_s32(vreinterpretq_s32_u32(sums), vreinterpretq_s8_u32(levels),
                                         vreinterpretq_s8_u32(inputs)));
}

}  // namespace
}  // namespace forerun

#include "byte_products.h"
