// Unpacks a span's levels once, for products with many rows.
#pragma once

#include "wide_scales.h"

namespace forerun {
namespace {

// A q4 group with its scale folded in. levels() gives (level - zero level) * scale + kZero, which
// fits a byte.
template <int kPanels, int kZero = 128>
class FoldedGroup {
 public:
  FORERUN_INLINE explicit FoldedGroup(const WeightBlock& block) : packed_{block} {
    FORERUN_UNROLL
    for (int side = 0; side < kPanels; ++side) {
      WeightBlock own = neighbour(Format::q4, block, 0, side);
      Ints scale = part_scales<Format::q4>(own, 0);
      Ints base = (splat_int(kZero) - (load_bytes(own.extras) >> 4 & 15) * scale) & 255;
      Ints two_bases = base + (base << 8);
      scales_[side] = scale + (scale << 16);
      bases_[side] = two_bases + (two_bases << 16);
    }
  }

  FORERUN_INLINE IntReg levels(int quad, int side, int at) const {
    const Shorts scaled =
        Shorts(packed_.levels(quad, side, at)) * Shorts(scales_[side].registers[at]);
    return IntReg(Bytes(scaled) + Bytes(bases_[side].registers[at]));
  }

 private:
  PackedGroup<Format::q4> packed_;
  Ints scales_[kPanels], bases_[kPanels];
};

// A span's levels, a byte each, so that its tiles need not all unpack them.
struct UnpackedSpan {
  // Fills `lines` from the groups that read(block) returns.
  template <Format kFormat, class Read>
  FORERUN_INLINE void fill(const WeightBlock& first, int groups, Read read) {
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
  DecodedFactors factors;  // only for tiles that apply the small scales themselves
};

template <Format kFormat, bool kUnpacked>
FORERUN_INLINE auto weights_of(const SpanJob& job, const WeightBlock& block, int group, int side) {
  if constexpr (kUnpacked) {
    return UnpackedGroup{job.unpacked->lines + group * kQuads, side};
  } else {
    return PackedGroup<kFormat>{block};
  }
}

}  // namespace
}  // namespace forerun
