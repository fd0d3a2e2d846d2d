// Integer products for Arm's i8mm. Its smmla multiplies eight inputs of two rows with the weights
// of two outputs, which is twice the work of sdot.
#pragma once

#include "arm.h"

namespace forerun {
namespace {

// Three pairs share the two shuffles that each eight inputs' weights need.
constexpr int kQ8Rows = 6;
constexpr int kNarrowRows = 6;

// Four outputs at a time, so that the sums and the inputs of three pairs fit in the registers.
template <int kPart, int kPairs, Format kFormat>
FORERUN_INLINE void dot_in_pairs(const Block& block, const ByteGroup<kFormat>* inputs,
                                 Floats* dots) {
  constexpr int kCount = kQuadsPerPart<kFormat>;
  FORERUN_UNROLL
  for (int quarter = 0; quarter < 4; ++quarter) {
    int32x4_t sums[kPairs][2];  // each has two outputs of the upper row, and then of the lower
    FORERUN_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      sums[pair][0] = sums[pair][1] =
          vcombine_s32(vdup_n_s32(signed_start(inputs[2 * pair], kPart)),
                       vdup_n_s32(signed_start(inputs[2 * pair + 1], kPart)));
    }
    FORERUN_UNROLL
    for (int quad = kPart * kCount; quad < (kPart + 1) * kCount; quad += 2) {
      const int32x4x2_t levels =
          vzipq_s32(vreinterpretq_s32_s8(signed_levels<kFormat>(block, quad, quarter)),
                    vreinterpretq_s32_s8(signed_levels<kFormat>(block, quad + 1, quarter)));
      FORERUN_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        const int8x16_t both = vcombine_s8(vld1_s8(inputs[2 * pair].levels + 4 * quad),
                                           vld1_s8(inputs[2 * pair + 1].levels + 4 * quad));
        FORERUN_UNROLL
        for (int side = 0; side < 2; ++side) {
          sums[pair][side] =
              vmmlaq_s32(sums[pair][side], both, vreinterpretq_s8_s32(levels.val[side]));
        }
      }
    }
    FORERUN_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      const int32x4_t left = sums[pair][0], right = sums[pair][1];
      dots[2 * pair].quarters[quarter] =
          vcvtq_f32_s32(vcombine_s32(vget_low_s32(left), vget_low_s32(right)));
      dots[2 * pair + 1].quarters[quarter] =
          vcvtq_f32_s32(vcombine_s32(vget_high_s32(left), vget_high_s32(right)));
    }
  }
}

template <int kPart, int kRows, Format kFormat>
FORERUN_INLINE void dot(const Block& block, const ByteGroup<kFormat>* inputs,
                        Floats (&dots)[kRows]) {
  if constexpr (kRows > 1) dot_in_pairs<kPart, kRows / 2>(block, inputs, dots);
  if constexpr (kRows % 2) dot_singly<kPart, 1>(block, inputs + kRows - 1, dots + kRows - 1);
}

}  // namespace
}  // namespace forerun
