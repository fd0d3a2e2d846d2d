// A tile's integer products for Arm's i8mm. Its smmla multiplies eight inputs of two rows with the
// weights of two outputs, which is twice the work of sdot.
#pragma once

#define FORERUN_PAIRS_ROWS
#include "arm.h"

namespace forerun {
namespace {

// Sums for two rows at a time. An odd last row is computed twice.
template <int kRows, int kPanels, Format kFormat>
class RowPairSums {
 public:
  static constexpr bool kAppliesScales = false;

  template <class Start>
  FORERUN_INLINE explicit RowPairSums(Start start) {
    FORERUN_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      const int32x4_t both =
          vcombine_s32(vdup_n_s32(start(2 * pair)), vdup_n_s32(start(lower(pair))));
      FORERUN_UNROLL
      for (int i = 0; i < 2 * kWidth; ++i) {
        sums_[pair][i / 2][i % 2] = kSubtractsZeroLevel<kFormat> ? vdupq_n_s32(0) : both;
      }
    }
  }

  template <int kPart, class Weights, class Input>
  FORERUN_INLINE void add(const Weights& weights, const Input* inputs, int group) {
    constexpr int kCount = kQuadsPerPart<kFormat>;
    FORERUN_UNROLL
    for (int quad = kPart * kCount; quad < (kPart + 1) * kCount; quad += 2) {
      int8x16_t eights[kPairs];
      FORERUN_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        eights[pair] = vcombine_s8(vld1_s8(inputs[2 * pair].levels + group * kGroup + 4 * quad),
                                   vld1_s8(inputs[lower(pair)].levels + group * kGroup + 4 * quad));
      }
      FORERUN_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        const auto levels = [&](int which) FORERUN_LAMBDA {
          return weights.levels(which, i / kRegisters, i % kRegisters) ^
                 (kSubtractsZeroLevel<kFormat> ? 0x80808080u : 0u);
        };
        const uint32x4x2_t zipped = vzipq_u32(levels(quad), levels(quad + 1));
        FORERUN_UNROLL
        for (int at = 0; at < 2 * kPairs; ++at) {
          int32x4_t& sum = sums_[at / 2][i][at % 2];
          sum = vmmlaq_s32(sum, eights[at / 2], vreinterpretq_s8_u32(zipped.val[at % 2]));
        }
      }
    }
  }

  FORERUN_INLINE Ints at(int row, int side) const {
    return each_register<Ints>([&](int i) FORERUN_LAMBDA {
      const auto& [left, right] = sums_[row / 2][side * kRegisters + i];
      return vreinterpretq_u32_s32(row % 2 ? vcombine_s32(vget_high_s32(left), vget_high_s32(right))
                                           : vcombine_s32(vget_low_s32(left), vget_low_s32(right)));
    });
  }

 private:
  static constexpr int kPairs = ceil_div(kRows, 2), kWidth = kPanels * kRegisters;
  static constexpr int lower(int pair) { return smaller(2 * pair + 1, kRows - 1); }

  int32x4_t sums_[kPairs][kWidth][2];  // two outputs of the upper row, and then of the lower
};

// One row gains nothing by smmla, and would pay for its shuffles.
template <int kRows, int kPanels, Format kFormat>
using Sums = std::conditional_t<kRows == 1, QuadSums<kRows, kPanels, kFormat>,
                                RowPairSums<kRows, kPanels, kFormat>>;

}  // namespace
}  // namespace forerun
