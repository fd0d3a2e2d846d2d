// Weights as the AMX products read them.
#pragma once

#include "matmul.h"

namespace forerun {
namespace {

// Offsets are set only for the formats that have them.
struct Factors {
  Floats scales, offsets;
};

// The two panels of a group of outputs. They, and those after them, are one run of blocks.
template <Format kFormat>
struct PanelPair {
  Block first;
  int groups;

  // One for each plane, and one for each panel's extras.
  static constexpr int kFetchShares = kPlanes + kPanelsPerGroup;

  FORERUN_INLINE Block block(size_t index) const {
    return {first.lines + index * share_bytes(kFormat), first.extras + index * extra_bytes(kFormat),
            first.nest + index / kNest * nest_bytes(kFormat), first.plane_bytes};
  }

  // A tile's rows must be evenly spaced, which a block's lines are not, so even q8 is copied. The
  // copy is signed, which spares each row of inputs an addition.
  FORERUN_INLINE void unpack(int group, int side, Words (&tile)[kQuads], Factors& factors) const {
    using Bytes = uint8_t __attribute__((vector_size(kLineBytes)));
    using Vectors = QuantisedTile<ByteGroup<kFormat>>;
    const Block from = block(side * groups + group);
    Words levels[kQuads];
    FORERUN_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      levels[quad] = load_levels<kFormat, Words>(from, quad, 0);
    }
    FORERUN_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      tile[quad] = Words(Bytes(levels[quad]) - uint8_t(zero_level(kFormat)));
    }
    factors.scales = Vectors::factors(from, 0);
    if constexpr (has_offsets(kFormat)) factors.offsets = Vectors::factors(from, 1);
  }

  // Asks for a share of a later block of each panel, or of the next two. On Emerald Rapids, asking
  // for a whole pair ahead took up to 1.1 of the time, and asking into the first cache 1.05.
  template <int kShare>
  FORERUN_INLINE void prefetch(int group) const {
    constexpr int kBlocksAhead = 8192 / kLineBytes / block_lines(kFormat);
    constexpr int kPlaneBytes = share_bytes(kFormat), kExtra = extra_bytes(kFormat);
    const int later = group + smaller(kBlocksAhead, groups);
    const size_t index = later < groups ? later : later + groups;
    if constexpr (kShare < kPlanes) {
      const uint8_t* plane = first.lines + kShare * first.plane_bytes;
      FORERUN_UNROLL
      for (int offset = 0; offset < kPlaneBytes; offset += kLineBytes) {
        fetch<2>(plane, index * kPlaneBytes + offset);
        fetch<2>(plane, (index + groups) * kPlaneBytes + offset);
      }
    } else {
      const size_t wanted = index + (kShare - kPlanes) * groups;
      FORERUN_UNROLL
      for (int offset = 0; offset < kExtra; offset += kLineBytes) {
        fetch<2>(first.extras, wanted * kExtra + offset);
      }
      if (is_nested(kFormat)) fetch<2>(first.nest, wanted / kNest * nest_bytes(kFormat));
    }
  }
};

}  // namespace
}  // namespace forerun
