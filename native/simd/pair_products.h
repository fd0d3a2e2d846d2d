// A tile's integer products for x86 without VNNI, which has to multiply bytes in pairs and widen
// the sums. simd/scalar.h says what `Sums` does.
#pragma once

namespace forerun {
namespace {

constexpr bool kFoldsInTiles = false;  // 8-bit levels cost more here than 4-bit ones
constexpr int kMinUnpackedRows = 13;

FORERUN_INLINE IntReg add_pair_products(IntReg sums, IntReg right, uint32_t left) {
  return pinned(sums + multiply_shorts(right, broadcast(left)));
}

}  // namespace
}  // namespace forerun

#include "weights.h"

namespace forerun {
namespace {

FORERUN_INLINE IntReg add_shorts(IntReg a, IntReg b) { return IntReg(Shorts(a) + Shorts(b)); }

template <int kRows, int kPanels, Format kFormat>
class Sums {
 public:
  // Widening to 32 bits is a multiplication anyway. It takes each scale in both halves of a lane.
  static constexpr bool kAppliesScales = true;

  template <class Start>
  FORERUN_INLINE explicit Sums(Start start) {
    FORERUN_UNROLL
    for (int i = 0; i < kRows * kPanels; ++i) {
      sums_[i / kPanels][i % kPanels] = splat_int(start(i / kPanels));
    }
  }

  template <int kPart, class Weights, class Input>
  FORERUN_INLINE void add(const Weights& weights, const Input* inputs, int group,
                          const Ints* scales = nullptr) {
    if constexpr (level_bits(kFormat) == 8) {
      add_stepped(weights, inputs, group);
    } else {
      FORERUN_UNROLL
      for (int step = 0; step < kQuadsPerPart<kFormat>; step += kQuadsTogether) {
        add_small_levels<kPart>(weights, inputs, group, step, scales);
      }
    }
  }

  FORERUN_INLINE Ints at(int row, int side) const { return sums_[row][side]; }

 private:
  static constexpr int kWidth = kPanels * kRegisters;
  // A 16-bit sum holds sixteen products of 15 * 127, or eight of 32 * 127. Levels of six bits get
  // into that range by starting from the value that cancels their zero level.
  static constexpr int kQuadsTogether = level_bits(kFormat) == 4 ? 8 : 4;

  FORERUN_INLINE void widen(int row, int i, IntReg pairs, IntReg multipliers) {
    IntReg& sum = sums_[row][i / kRegisters].registers[i % kRegisters];
    sum = pinned(sum + multiply_shorts(pairs, multipliers));
  }

  template <int kPart, class Weights, class Input>
  FORERUN_INLINE void add_small_levels(const Weights& weights, const Input* inputs, int group,
                                       int first_step, const Ints* scales) {
    IntReg pairs[kRows][kWidth];
    FORERUN_UNROLL
    for (int step = 0; step < kQuadsTogether; ++step) {
      const int quad = quad_at(kFormat, kPart, first_step + step);
      IntReg levels[kWidth];
      FORERUN_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        levels[i] = pinned(weights.levels(quad, i / kRegisters, i % kRegisters));
      }
      FORERUN_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const IntReg input = broadcast(inputs[row].quad(group, quad));
        FORERUN_UNROLL
        for (int i = 0; i < kWidth; ++i) {
          const IntReg products = multiply_bytes(levels[i], input);
          if constexpr (kFormat == Format::q6_k) {
            if (step == 0) pairs[row][i] = broadcast(inputs[row].part_start(group, kPart));
          }
          const bool started = step || kFormat == Format::q6_k;
          pairs[row][i] = pinned(started ? add_shorts(pairs[row][i], products) : products);
        }
      }
    }
    FORERUN_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      const IntReg scale =
          scales ? scales[i / kRegisters].registers[i % kRegisters] : broadcast(0x10001u);
      FORERUN_UNROLL
      for (int row = 0; row < kRows; ++row) {
        widen(row, i, pairs[row][i], scale);
      }
    }
  }

  // Adds products of 8-bit levels with SteppedLevels inputs, in five instructions for 64 products.
  // On Zen 3, moving the weights' signs to the inputs takes eight and ran at 0.64 of this speed;
  // 16-bit products and split nibbles also take eight. On Zen 2, Winograd's inner product halved
  // the multiplications but was slower at 3 to 16 rows.
  template <class Weights, class Input>
  FORERUN_INLINE void add_stepped(const Weights& weights, const Input* inputs, int group) {
    FORERUN_UNROLL
    for (int quad = 0; quad < kQuads; quad += 2) {
      IntReg levels[kWidth][2];
      FORERUN_UNROLL
      for (int i = 0; i < 2 * kWidth; ++i) {
        levels[i / 2][i % 2] =
            pinned(weights.levels(quad + i % 2, i / 2 / kRegisters, i / 2 % kRegisters));
      }
      FORERUN_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const IntReg first = broadcast(inputs[row].quad(group, quad));
        IntReg fours[kWidth];
        FORERUN_UNROLL
        for (int i = 0; i < kWidth; ++i) fours[i] = multiply_bytes(levels[i][0], first);
        fours[kWidth - 1] = pinned(fours[kWidth - 1]);
        const IntReg second = broadcast(inputs[row].quad(group, quad + 1));
        FORERUN_UNROLL
        for (int i = 0; i < kWidth; ++i) {
          fours[i] = pinned(add_shorts(fours[i], multiply_bytes(levels[i][1], second)));
        }
        const IntReg steps = broadcast(inputs[row].step_pair(group, quad));
        FORERUN_UNROLL
        for (int i = 0; i < kWidth; ++i) widen(row, i, fours[i], steps);
      }
    }
  }

  Ints sums_[kRows][kPanels];
};

}  // namespace
}  // namespace forerun
