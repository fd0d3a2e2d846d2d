// The primitives that Arm's kernels share, with four registers to a vector. simd/scalar.h documents
// them.
#pragma once

#include <arm_neon.h>

#include "../rounding.h"

namespace forerun {
namespace {

// None of these constants has been tuned on an Arm processor.
constexpr int kRegisterCount = 32;
constexpr int kL1PrefetchBytes = 2048;
constexpr int kL2PrefetchBytes = 0;
constexpr int kMaxWideRows = 6;
constexpr int kMaxScaledRows = 6;
constexpr int kMaxNarrowRows = 6;
constexpr int kMaxNarrowByteRows = 6;
constexpr int kMaxFloatRows = 6;
constexpr int kMaxAttentionRows = 6;
constexpr int kMaxPairedRows = 2;
constexpr bool kFoldsInTiles = false;
constexpr int kMinUnpackedRows = 13;
constexpr bool kSignedLevels = true;

using FloatReg = float32x4_t;
using IntReg = uint32x4_t;

FORERUN_INLINE FloatReg broadcast(float value) { return vdupq_n_f32(value); }
FORERUN_INLINE IntReg broadcast(uint32_t value) { return vdupq_n_u32(value); }
FORERUN_INLINE FloatReg fused_mul_add(FloatReg a, FloatReg b, FloatReg c) {
  return vfmaq_f32(c, a, b);
}
FORERUN_INLINE FloatReg maximum(FloatReg a, FloatReg b) { return vmaxq_f32(a, b); }
FORERUN_INLINE FloatReg to_float_reg(IntReg words) {
  return vcvtq_f32_s32(vreinterpretq_s32_u32(words));
}

FORERUN_INLINE FloatReg read_halves(const uint8_t* from) {
  return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from)));
}
FORERUN_INLINE IntReg read_bytes(const uint8_t* from) {
  const int8x8_t bytes = vreinterpret_s8_u32(vdup_n_u32(read_unaligned<uint32_t>(from)));
  return vreinterpretq_u32_s32(vmovl_s16(vget_low_s16(vmovl_s8(bytes))));
}
FORERUN_INLINE IntReg read_byte_pairs(const uint8_t* from) {
  return vreinterpretq_u32_s16(vmovl_s8(vreinterpret_s8_u8(vld1_u8(from))));
}

template <int kDistance>
FORERUN_INLINE FloatReg swapped_lanes(FloatReg floats) {
  return kDistance == 1 ? vrev64q_f32(floats) : vextq_f32(floats, floats, 2);
}

FORERUN_INLINE IntReg lookup_levels(const LevelTable& table, IntReg indices) {
  return vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table.bytes), vreinterpretq_u8_u32(indices)));
}

FORERUN_INLINE IntReg pinned(IntReg sum) {
  asm volatile("" : "+w"(sum));
  return sum;
}

// The first number of each pair goes to the register's lower half, and the second to its upper.
FORERUN_INLINE IntReg arranged_pairs(IntReg pairs) {
  return vreinterpretq_u32_u16(vshrn_high_n_u32(vmovn_u32(pairs), pairs, 16));
}
FORERUN_INLINE IntReg add_pair_products(IntReg sums, IntReg right, uint32_t left) {
  const int16x8_t numbers = vreinterpretq_s16_u32(right);
  const int16x4_t pair = vreinterpret_s16_u32(vdup_n_u32(left));
  const int32x4_t half =
      vmlal_lane_s16(vreinterpretq_s32_u32(sums), vget_low_s16(numbers), pair, 0);
  return vreinterpretq_u32_s32(vmlal_high_lane_s16(half, numbers, pair, 1));
}

FORERUN_INLINE IntReg add_byte_products(IntReg sums, IntReg levels, IntReg inputs) {
  return vreinterpretq_u32_s32(vdotq_s32(vreinterpretq_s32_u32(sums), vreinterpretq_s8_u32(levels),
                                         vreinterpretq_s8_u32(inputs)));
}

}  // namespace
}  // namespace forerun

#include "byte_products.h"
