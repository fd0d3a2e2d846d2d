// A tile's integer products, where one instruction adds four products of bytes to each lane.
// simd/scalar.h says what `Sums` does.
#pragma once

#include "weights.h"

namespace forerun {
namespace {

// Arm's dot products take signed weights. Levels under 8 bits fit as they are. 8-bit levels have
// their zero level subtracted, so their sums need no start value.
template <Format kFormat>
constexpr bool kSubtractsZeroLevel = level_bits(kFormat) == 8 && kSignedLevels;

template <int kRows, int kPanels, Format kFormat>
class QuadSums {
 public:
  static constexpr bool kAppliesScales = false;

  template <class Start>
  FORERUN_INLINE explicit QuadSums(Start start) {
    FORERUN_UNROLL
    for (int i = 0; i < kRows * kPanels; ++i) {
      sums_[i / kPanels][i % kPanels] =
          splat_int(kSubtractsZeroLevel<kFormat> ? 0 : start(i / kPanels));
    }
  }

  template <int kPart, class Weights, class Input>
  FORERUN_INLINE void add(const Weights& weights, const Input* inputs, int group) {
    constexpr int kWidth = kPanels * kRegisters;
    FORERUN_UNROLL
    for (int step = 0; step < kQuadsPerPart<kFormat>; ++step) {
      const int quad = quad_at(kFormat, kPart, step);
      IntReg levels[kWidth];
      FORERUN_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        levels[i] = weights.levels(quad, i / kRegisters, i % kRegisters) ^
                    (kSubtractsZeroLevel<kFormat> ? 0x80808080u : 0u);
      }
      FORERUN_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const IntReg input = broadcast(inputs[row].quad(group, quad));
        FORERUN_UNROLL
        for (int i = 0; i < kWidth; ++i) {
          IntReg& sum = sums_[row][i / kRegisters].registers[i % kRegisters];
          sum = add_byte_products(sum, levels[i], input);
        }
      }
    }
  }

  FORERUN_INLINE Ints at(int row, int side) const { return sums_[row][side]; }

 private:
  Ints sums_[kRows][kPanels];
};

#if !defined(FORERUN_PAIRS_ROWS)  // simd/i8mm.h defines this, and its own Sums
template <int kRows, int kPanels, Format kFormat>
using Sums = QuadSums<kRows, kPanels, kFormat>;
#endif

}  // namespace
}  // namespace forerun
