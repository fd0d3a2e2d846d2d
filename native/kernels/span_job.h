// One span of a pair of panels, as a tile is given it, and the prefetching of the weights after it.
#pragma once

#include "../kernels.h"

namespace forerun {
namespace {

using Totals = Floats[kSides];  // one row's running outputs

struct UnpackedSpan;

struct SpanJob {
  WeightBlock first;
  int groups;
  // Several tiles share the prefetching of a later span. These are the offsets of this tile's share
  // in a plane and in the extras, and the bytes that each group adds to them (0 for a lone tile).
  size_t lines_ahead, extras_ahead, lines_step, extras_step;
  const UnpackedSpan* unpacked;
};

constexpr int sides_at_once(int rows) { return rows <= kMaxPairedRows ? kSides : 1; }

// The tiles that read each span, one after the other.
template <Format kFormat>
class SpanTiles {
 public:
  // Rows are shared evenly among the fewest tiles that hold them.
  FORERUN_INLINE SpanTiles(int rows, int max_height, UnpackedSpan* unpacked,
                           bool always_paired = false)
      : strips_(ceil_div(rows, max_height)), height_(rows), always_paired_(always_paired) {
    job_.unpacked = unpacked;
    if (strips_ == 1 && sides(rows) == kSides) return;  // divisions would show in short panels
    height_ = rows / strips_;
    taller_ = rows % strips_;
    const int tiles = strips_ * kSides / sides(height_);
    job_.lines_step = ceil_div(kLines, tiles);
    job_.extras_step = ceil_div(kExtras, tiles);
  }

  // Calls body(job, first row, rows, first side) for each tile.
  template <class Body>
  FORERUN_INLINE void for_each(const WeightBlock& first, int groups, Body body) {
    job_.first = first;
    job_.groups = groups;
    // The first tile reads the whole span, so all tiles prefetch for the next span.
    job_.lines_ahead = kLead * kLines;
    job_.extras_ahead = kLead * kExtras;
    for (int strip = 0, row = 0, rows; strip < strips_; ++strip, row += rows) {
      rows = height_ + (strip < taller_);
      for (int side = 0; side < kSides; side += sides(rows)) {
        body(job_, row, rows, side);
        job_.lines_ahead += groups * job_.lines_step;
        job_.extras_ahead += groups * job_.extras_step;
      }
    }
  }

 private:
  static constexpr int kLines = kSides * share_bytes(kFormat);
  static constexpr int kExtras = kSides * extra_bytes(kFormat);
  static constexpr int kLead =
      kSpanGroups + ceil_div(4096 / kPlanes, kLines);  // in groups: a span and 4 KiB

  FORERUN_INLINE int sides(int rows) const { return always_paired_ ? kSides : sides_at_once(rows); }

  const int strips_;         // strips of rows
  int height_, taller_ = 0;  // the first `taller_` strips have one more row
  const bool always_paired_;
  SpanJob job_ = {};
};

// Walks through a span's groups, for a tile that takes kPanels panels from `side` on. It prefetches
// later weights at an even pace, so that arithmetic hides the wait. Prefetching the next tile's
// inputs too was no faster on Zen 3 or Zen 5.
template <Format kFormat, int kPanels>
class GroupCursor {
 public:
  FORERUN_INLINE GroupCursor(const SpanJob& job, int side)
      : block_(neighbour(kFormat, job.first, 0, side)),
        job_(job),
        lines_(job.first.lines + job.lines_ahead),
        extras_(job.first.extras + job.extras_ahead) {}

  FORERUN_INLINE WeightBlock next() {
    if (kPanels < kSides || job_.lines_step) {
      prefetch_share();
    } else if (kL2PrefetchBytes > 0 && kPrefetchesToL2) {
      prefetch_alone<2, kL2PrefetchBytes>();
    } else {
      prefetch_alone<1, kL1PrefetchBytes>();
    }
    WeightBlock found = block_;
    block_ = neighbour(kFormat, found, 1, 0);
    return found;
  }

 private:
  static constexpr int kExtras = extra_bytes(kFormat);

  template <int kCacheLevel, int kBytes>
  FORERUN_INLINE void prefetch_alone() const {
    constexpr int kLines = block_lines(kFormat) * kSides;
    constexpr int kBlocks = ceil_div(kBytes / kLineBytes, kLines) * kSides;
    FORERUN_UNROLL
    for (int i = 0; i < kLines; ++i) {
      prefetch_line<kCacheLevel>(block_.lines + i % kPlanes * block_.plane_bytes,
                                 kBlocks * share_bytes(kFormat) + i / kPlanes * kLineBytes);
    }
    FORERUN_UNROLL
    for (int offset = 0; offset < kSides * kExtras; offset += kLineBytes) {
      prefetch_line<kCacheLevel>(block_.extras, kBlocks * kExtras + offset);
    }
  }

  // Prefetches this tile's share into L1: on Zen 5, 20 rows took 1.1 times as long with L2.
  FORERUN_INLINE void prefetch_share() {
    for (size_t offset = 0;;) {
      FORERUN_UNROLL
      for (int plane = 0; plane < kPlanes; ++plane)
        prefetch_line<1>(lines_, plane * block_.plane_bytes + offset);
      if (share_bytes(kFormat) <= kLineBytes || (offset += kLineBytes) >= job_.lines_step) break;
    }
    for (size_t offset = 0; kExtras > 0;) {
      prefetch_line<1>(extras_, offset);
      if (kExtras <= kLineBytes || (offset += kLineBytes) >= job_.extras_step) break;
    }
    lines_ += job_.lines_step;
    extras_ += job_.extras_step;
  }

  WeightBlock block_;
  const SpanJob& job_;
  const uint8_t *lines_, *extras_;
};

}  // namespace
}  // namespace forerun
