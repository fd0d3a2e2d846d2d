// The scales and offsets of a wide format's span, and how they turn its integer sums into floats.
#pragma once

#include "span_job.h"

namespace forerun {
namespace {

// The small integer scale of one part of a group.
template <Format kFormat>
FORERUN_INLINE Ints part_scales(const WeightBlock& block, int part) {
  Ints bytes = load_bytes(block.extras + part * kLanes);
  return kFormat == Format::q4 ? (bytes & 15) + splat_int(1) : bytes;
}

// The multipliers of two groups' input sums. At q4 a multiplier is the group's zero level times its
// scale. Otherwise it is the group's offset, which has its own scale for the span.
template <Format kFormat>
FORERUN_INLINE Ints offset_pairs(const uint8_t* first, const uint8_t* second) {
  if (has_offsets(kFormat)) return load_bytes(first + kLanes) + (load_bytes(second + kLanes) << 16);
  Ints bytes = (load_bytes(first) & 255) + (load_bytes(second) << 16);
  Ints scales = (bytes & 0x000f000f) + splat_int(0x00010001), zeros = bytes >> 4 & 0x000f000f;
  return FORERUN_EACH(Ints, IntReg(Shorts(scales.registers[i]) * Shorts(zeros.registers[i])));
}

// The factors of a span's weights, decoded as they are wanted. `first` is the span's first weight
// block.
template <Format kFormat>
struct PackedFactors {
  WeightBlock first;

  // A part's scales, in the form that `Sums` or a 32-bit product takes.
  FORERUN_INLINE Ints multipliers(int group, int part, int side) const {
    const Ints scales = part_scales<kFormat>(neighbour(kFormat, first, group, side), part);
    return Sums<1, 1, kFormat>::kAppliesScales ? (scales << 16) + (scales & 0xffff) : scales;
  }
  // Beyond a short span this reads other bytes of the matrix, but there the inputs are zero.
  FORERUN_INLINE Ints offsets(int pair, int side) const {
    return arranged(offset_pairs<kFormat>(neighbour(kFormat, first, 2 * pair, side).extras,
                                          neighbour(kFormat, first, 2 * pair + 1, side).extras));
  }
  // The span's float multiplier of the scales (which = 0) or the offsets (1). They may be the same.
  FORERUN_INLINE Floats scale(int which, int side) const {
    const uint8_t* halves = neighbour(kFormat, first, 0, side).span_scales;
    return load_halves(halves + which * has_offsets(kFormat) * kHalvesBytes);
  }
};

// Like PackedFactors, but decoded once for all tiles. On Zen 3, that makes 64 rows of q4 7% faster.
struct DecodedFactors {
  template <Format kFormat>
  FORERUN_INLINE void fill(const PackedFactors<kFormat>& packed, int groups) {
    FORERUN_UNROLL
    for (int side = 0; side < kSides; ++side) {
      for (int group = 0; group < groups; ++group) {
        for (int part = 0; part < scales_per_group(kFormat); ++part) {
          sides[side].multipliers[group][part] = packed.multipliers(group, part, side);
        }
      }
      for (int pair = 0; kFormat != Format::q6_k && pair < kSpanGroups / 2; ++pair) {
        sides[side].offsets[pair] = packed.offsets(pair, side);
      }
      for (int i = 0; i < 2; ++i) sides[side].scales[i] = packed.scale(i, side);
    }
  }

  struct Side {
    Ints multipliers[kSpanGroups][2], offsets[kSpanGroups / 2];
    Floats scales[2];
  } sides[kSides];

  struct View {
    const Side* sides;

    FORERUN_INLINE Ints multipliers(int group, int part, int side) const {
      return sides[side].multipliers[group][part];
    }
    FORERUN_INLINE Ints offsets(int pair, int side) const { return sides[side].offsets[pair]; }
    FORERUN_INLINE Floats scale(int which, int side) const { return sides[side].scales[which]; }
  };
};

// Adds a span's integer sums, sum_at(row, side), to the totals from `first_side` on, where the
// `factors` begin too. If `kLacksOffsets`, the sums are without the groups' offsets.
template <Format kFormat, bool kLacksOffsets, int kRows, int kPanels, class Factors, class Input,
          class SumAt>
FORERUN_INLINE void scale_span(const Factors& factors, const Input* inputs, SumAt sum_at,
                               Totals* __restrict totals, int first_side) {
  Ints rests[kRows * kPanels];
  FORERUN_UNROLL
  for (int i = 0; i < kRows * kPanels; ++i) {
    rests[i] = has_offsets(kFormat) ? Ints{} : sum_at(i / kPanels, i % kPanels);
  }
  if constexpr (kLacksOffsets) {
    FORERUN_UNROLL
    for (int group = 0; group < kSpanGroups; group += 2) {
      Ints pairs[kPanels];
      FORERUN_UNROLL
      for (int side = 0; side < kPanels; ++side) pairs[side] = factors.offsets(group / 2, side);
      FORERUN_UNROLL
      for (int i = 0; i < kRows * kPanels; ++i) {
        rests[i] =
            add_pair_products(rests[i], pairs[i % kPanels], inputs[i / kPanels].sums + group);
      }
    }
  }
  Floats scales[kPanels], rest_scales[kPanels];
  FORERUN_UNROLL
  for (int side = 0; side < kPanels; ++side) {
    scales[side] = factors.scale(0, side);
    rest_scales[side] = factors.scale(1, side);
  }
  FORERUN_UNROLL
  for (int i = 0; i < kRows * kPanels; ++i) {
    const int row = i / kPanels, side = i % kPanels;
    Floats scaled = mul(to_floats(rests[i]), rest_scales[side]);
    if (has_offsets(kFormat)) scaled = mul_add(to_floats(sum_at(row, side)), scales[side], scaled);
    Floats& total = totals[row][first_side + side];
    total = mul_add(scaled, splat(inputs[row].scale), total);
  }
}

}  // namespace
}  // namespace forerun
