// Weights as the narrow AMX products read them.
#pragma once

#include "matmul.h"

namespace forerun {
namespace {

// One weight block's scales and offsets. Offsets are set only for the formats that have them.
struct Factors {
  Floats scales, offsets;
};

// The two panels of a group of outputs. Their weight blocks, and the next pairs', are contiguous.
template <Format kFormat>
struct PanelPair {
  WeightBlock first;
  int groups;

  // One share for each plane, and one for each side's extras.
  static constexpr int kPrefetchShares = kPlanes + kSides;

  FORERUN_INLINE WeightBlock block(int group, int side) const {
    WeightBlock found = neighbour(kFormat, first, group, side);
    found.span_scales += size_t(group) / kSpanGroups * kSides * span_scale_bytes(kFormat);
    return found;
  }

  // A tile's rows must be evenly spaced, which a weight block's lines are not, so even q8_0 is
  // copied. The copy is signed, which spares each row of inputs an addition.
  FORERUN_INLINE void unpack(int group, int side, IntReg (&tile)[kQuads], Factors& factors) const {
    using Vectors = NarrowTile<kFormat, ByteLevels>;
    const WeightBlock from = block(group, side);
    IntReg levels[kQuads];
    FORERUN_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      levels[quad] = PackedGroup<kFormat>{from}.levels(quad, 0, 0);
    }
    FORERUN_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      tile[quad] = IntReg(Bytes(levels[quad]) - uint8_t(zero_level(kFormat)));
    }
    factors.scales = Vectors::scales(from);
    if constexpr (has_offsets(kFormat)) factors.offsets = Vectors::offsets(from);
  }

  // Prefetches one share of a later group into L2. On Emerald Rapids, prefetching a whole pair
  // ahead took up to 1.1 times as long, and prefetching into L1 1.05 times.
  template <int kShare>
  FORERUN_INLINE void prefetch(int group) const {
    constexpr int kPlaneBytes = kSides * share_bytes(kFormat), kExtra = extra_bytes(kFormat);
    const size_t later = group + 8192 / kLineBytes / block_lines(kFormat);
    if constexpr (kShare < kPlanes) {
      FORERUN_UNROLL
      for (int offset = 0; offset < kPlaneBytes; offset += kLineBytes) {
        prefetch_line<2>(first.lines + kShare * first.plane_bytes, later * kPlaneBytes + offset);
      }
    } else {
      FORERUN_UNROLL
      for (int offset = 0; offset < kExtra; offset += kLineBytes) {
        prefetch_line<2>(first.extras, (later * kSides + kShare - kPlanes) * kExtra + offset);
      }
      if (has_span_scale(kFormat)) {
        prefetch_line<2>(first.span_scales,
                         later / kSpanGroups * kSides * span_scale_bytes(kFormat));
      }
    }
  }
};

}  // namespace
}  // namespace forerun
