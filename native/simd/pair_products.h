// Integer products for x86 without VNNI, which has to multiply bytes in pairs and widen the sums.
// They are written over `Ints`, of which kRegisters make a vector.
#pragma once

#include "stepped_inputs.h"

namespace forerun {
namespace {

FORERUN_INLINE Ints widened(Ints pairs) { return multiply_shorts(pairs, broadcast(0x00010001)); }

// A group's sixteen products of at most 15 * 127 fit in 16 bits, so they are widened only once.
template <int kRows, Format kFormat>
FORERUN_INLINE void sum_nibbles(const Block& block, const ByteGroup<kFormat>* inputs,
                                Ints (&sums)[kRows][kRegisters]) {
  FORERUN_UNROLL
  for (int step = 0; step < kQuads; ++step) {
    const int quad = quad_at(kFormat, 0, step);
    Ints levels[kRegisters];
    FORERUN_UNROLL
    for (int at = 0; at < kRegisters; ++at) levels[at] = load_register<kFormat>(block, quad, at);
    FORERUN_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Ints input = broadcast(inputs[row].quad(quad));
      FORERUN_UNROLL
      for (int at = 0; at < kRegisters; ++at) {
        const Ints pairs = multiply_bytes(levels[at], input);
        sums[row][at] = pinned(step ? add_shorts(sums[row][at], pairs) : pairs);
      }
    }
  }
  FORERUN_UNROLL
  for (int row = 0; row < kRows; ++row) {
    const Ints start = broadcast(inputs[row].start(0));
    for (Ints& sum : sums[row]) sum = add_ints(widened(sum), start);
  }
}

// Four products of at most 63 * 127 fit, so two quads are widened together.
template <int kPart, int kRows, Format kFormat>
FORERUN_INLINE void sum_up_to_six_bits(const Block& block, const ByteGroup<kFormat>* inputs,
                                       Ints (&sums)[kRows][kRegisters]) {
  FORERUN_UNROLL
  for (int step = 0; step < kQuadsPerPart<kFormat>; step += 2) {
    const int first = quad_at(kFormat, kPart, step), second = quad_at(kFormat, kPart, step + 1);
    Ints levels[kRegisters][2];
    FORERUN_UNROLL
    for (int i = 0; i < 2 * kRegisters; ++i) {
      levels[i / 2][i % 2] = load_register<kFormat>(block, i % 2 ? second : first, i / 2);
    }
    FORERUN_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const ByteGroup<kFormat>& input = inputs[row];
      FORERUN_UNROLL
      for (int at = 0; at < kRegisters; ++at) {
        const Ints pairs = add_shorts(multiply_bytes(levels[at][0], broadcast(input.quad(first))),
                                      multiply_bytes(levels[at][1], broadcast(input.quad(second))));
        const Ints before = step ? sums[row][at] : broadcast(input.start(kPart));
        sums[row][at] = pinned(add_ints(before, widened(pairs)));
      }
    }
  }
}

// Five instructions for 64 products. Moving the weights' signs to a ByteGroup takes eight, and ran
// at 0.64 of this speed on Zen 3.
template <int kPart, int kRows, Format kFormat>
FORERUN_INLINE void dot(const Block& block, const SteppedGroup<kFormat>* inputs,
                        Floats (&dots)[kRows]) {
  Ints sums[kRows][kRegisters];
  FORERUN_UNROLL
  for (int quad = 0; quad < kQuads; quad += 2) {
    Ints levels[kRegisters][2];
    FORERUN_UNROLL
    for (int i = 0; i < 2 * kRegisters; ++i) {
      levels[i / 2][i % 2] = pinned(load_register<kFormat>(block, quad + i % 2, i / 2));
    }
    FORERUN_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const SteppedGroup<kFormat>& input = inputs[row];
      const Ints first = broadcast(input.quad(quad));
      Ints fours[kRegisters];
      FORERUN_UNROLL
      for (int at = 0; at < kRegisters; ++at) {
        fours[at] = multiply_bytes(levels[at][0], first);
      }
      fours[kRegisters - 1] = pinned(fours[kRegisters - 1]);
      const Ints second = broadcast(input.quad(quad + 1));
      FORERUN_UNROLL
      for (int at = 0; at < kRegisters; ++at) {
        fours[at] = pinned(add_shorts(fours[at], multiply_bytes(levels[at][1], second)));
      }
      const Ints steps = broadcast(input.step_pair(quad));
      FORERUN_UNROLL
      for (int at = 0; at < kRegisters; ++at) {
        const Ints before = quad ? sums[row][at] : broadcast(input.start(kPart));
        sums[row][at] = pinned(add_ints(before, multiply_shorts(fours[at], steps)));
      }
    }
  }
  to_floats(sums, dots);
}

template <int kPart, int kRows, Format kFormat>
FORERUN_INLINE void dot(const Block& block, const ByteGroup<kFormat>* inputs,
                        Floats (&dots)[kRows]) {
  Ints sums[kRows][kRegisters];
  if constexpr (level_bits(kFormat) == 4) {
    sum_nibbles(block, inputs, sums);
  } else {
    sum_up_to_six_bits<kPart>(block, inputs, sums);
  }
  to_floats(sums, dots);
}

}  // namespace
}  // namespace forerun
