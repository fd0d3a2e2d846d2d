// One group of quantised weights, as the integer products read it.
#pragma once

#include "vectors.h"

namespace forerun {
namespace {

// A part is the inputs of a group that share a scale: half of the group at q6_k, otherwise all.
template <Format kFormat>
constexpr int kQuadsPerPart = kQuads / scales_per_group(kFormat);

// The order in which a part's quads are read. Quads that share a line come one after the other.
constexpr int quad_at(Format format, int part, int step) {
  if (bits(format) == 8 || scales_per_group(format) > 1) return part * kQuads / 2 + step;
  return step / 2 + step % 2 * 4;
}

template <Format kFormat>
struct PackedGroup {
  WeightBlock block;  // side 0 of the pair

  // One register of the stored levels of a quad of inputs.
  FORERUN_INLINE IntReg levels(int quad, int side, int at) const {
    constexpr uint32_t kEachByte = 0x01010101;
    WeightBlock own = neighbour(kFormat, block, 0, side);
    if constexpr (bits(kFormat) < 8 && kRegisterCount < 32) {
      // Has a line read again for its high nibbles. Clang would keep it, and spill sums instead.
      if (quad >= 4) asm("" : "+r"(own.lines));
    }
    const size_t offset = at * sizeof(IntReg);
    IntReg found =
        read_unaligned<IntReg>(line_of(kFormat, own, quad % block_lines(kFormat)) + offset);
    if constexpr (bits(kFormat) < 8) found = found >> (quad / 4 * 4) & 15 * kEachByte;
    if constexpr (high_lines(kFormat) > 0) {
      const IntReg high = read_unaligned<IntReg>(high_line_of(kFormat, own, quad) + offset);
      const int shift = high_shift(kFormat, quad);
      found |= (shift < 4 ? high << (4 - shift) : high >> (shift - 4)) &
               ((1u << bits(kFormat)) - 16) * kEachByte;
    }
    if constexpr (has_table(kFormat)) return lookup_levels(table_of(kFormat), found);
    return found;
  }
};

// Like PackedGroup, for levels that have been unpacked to a byte each.
struct UnpackedGroup {
  const Ints (*lines)[kSides];  // by quad
  int first_side;

  FORERUN_INLINE IntReg levels(int quad, int side, int at) const {
    return lines[quad][first_side + side].registers[at];
  }
};

}  // namespace
}  // namespace forerun
