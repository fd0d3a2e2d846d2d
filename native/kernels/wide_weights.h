// The weights of a wide format's span: their scales, and their unpacking for many rows.
#pragma once

#include "span_job.h"

namespace forerun {
namespace {

// A part's small integer scale.
template <Format kFormat>
FORERUN_INLINE Ints part_scales(const Block& block, int part) {
  Ints bytes = load_bytes(block.extras + part * kLanes);
  return kFormat == Format::q4 ? (bytes & 15) + splat_int(1) : bytes;
}

// For two groups, what the sum of each one's inputs is multiplied by: at q4 its zero level times
// its scale, and otherwise its offset, which has a span's scale of its own.
template <Format kFormat>
FORERUN_INLINE Ints offset_pairs(const uint8_t* first, const uint8_t* second) {
  if (has_offsets(kFormat)) return load_bytes(first + kLanes) + (load_bytes(second + kLanes) << 16);
  Ints bytes = (load_bytes(first) & 255) + (load_bytes(second) << 16);
  Ints scales = (bytes & 0x000f000f) + splat_int(0x00010001), zeros = bytes >> 4 & 0x000f000f;
  return FORERUN_EACH(Ints, Words(Shorts(scales.registers[i]) * Shorts(zeros.registers[i])));
}

// Adds a span's integer sums, sum_at(row, side), to the totals from `first_side` on. `first` is the
// span's first block on that side. If `kLacksOffsets`, the sums are without the groups' offsets.
template <Format kFormat, bool kLacksOffsets, int kRows, int kPanels, class Input, class SumAt>
FORERUN_INLINE void scale_span(const Block& first, const Input* inputs, SumAt sum_at,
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
      for (int side = 0; side < kPanels; ++side) {
        // Beyond a short span this reads other bytes of the matrix, but there the inputs are zero.
        pairs[side] =
            arranged(offset_pairs<kFormat>(neighbour(kFormat, first, group, side).extras,
                                           neighbour(kFormat, first, group + 1, side).extras));
      }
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
    const uint8_t* halves = neighbour(kFormat, first, 0, side).span_scales;
    scales[side] = load_halves(halves);
    rest_scales[side] = load_halves(halves + has_offsets(kFormat) * kHalvesBytes);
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

// At q4, a level less its zero level, times its scale, fits a byte. This gives it plus `kZero`, as
// a PackedGroup gives levels.
template <int kPanels, int kZero = 128>
class FoldedGroup {
 public:
  FORERUN_INLINE explicit FoldedGroup(const Block& block) : packed_{block} {
    FORERUN_UNROLL
    for (int side = 0; side < kPanels; ++side) {
      Block own = neighbour(Format::q4, block, 0, side);
      Ints scale = part_scales<Format::q4>(own, 0);
      Ints base = (splat_int(kZero) - (load_bytes(own.extras) >> 4 & 15) * scale) & 255;
      Ints two_bases = base + (base << 8);
      scales_[side] = scale + (scale << 16);
      bases_[side] = two_bases + (two_bases << 16);
    }
  }

  FORERUN_INLINE Words levels(int quad, int side, int at) const {
    const Shorts scaled =
        Shorts(packed_.levels(quad, side, at)) * Shorts(scales_[side].registers[at]);
    return Words(Bytes(scaled) + Bytes(bases_[side].registers[at]));
  }

 private:
  PackedGroup<Format::q4> packed_;
  Ints scales_[kPanels], bases_[kPanels];
};

// A span's levels, a byte each, so that its tiles need not all unpack them.
struct UnpackedSpan {
  // From the groups that read(block) returns.
  template <Format kFormat, class Read>
  FORERUN_INLINE void fill(const Block& first, int groups, Read read) {
    for (int group = 0; group < groups; ++group) {
      FORERUN_UNROLL
      for (int side = 0; side < kSides; ++side) {
        auto weights = read(neighbour(kFormat, first, group, side));
        Ints made[kQuads];  // all are read before any is stored, since some share a line
        FORERUN_UNROLL
        for (int quad = 0; quad < kQuads; ++quad) {
          made[quad] = FORERUN_EACH(Ints, weights.levels(quad, 0, i));
        }
        FORERUN_UNROLL
        for (int quad = 0; quad < kQuads; ++quad) lines[group * kQuads + quad][side] = made[quad];
      }
    }
  }

  Ints lines[kSpanGroups * kQuads][kSides];
};

}  // namespace
}  // namespace forerun
