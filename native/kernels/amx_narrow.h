// The narrow formats' products on AMX. Every group has its own scales, so the tiles cannot add
// groups up, and scaling is most of the cost.
#pragma once

#include "amx_pipeline.h"

namespace forerun {
namespace {

constexpr int kMinAmxRows = 13;

// Each tile height is compiled separately, so only even heights are used.
constexpr int even_height(int rows) { return ceil_div(tile_height(rows, kTileRows), 2) * 2; }

// A lone tile has its own code, with less bookkeeping: 16 rows of q4_0 took 0.9 of the time.
template <Format kFormat, int kHeight, bool kLone>
__attribute__((noinline)) void add_narrow_tiles(const Band& band, Totals* totals) {
  using Input = NarrowSpan<kFormat, ByteLevels>;
  Stages stages;
  const Pipeline<kFormat> pipeline = {
      {block_at(band.matrix, band.pair * kSides, 0), band.inputs.groups},
      span_at<Input>(band.inputs, 0, band.first_row),
      band.inputs.rows,
      kHeight,
      kLone ? 1 : ceil_div(band.rows, kHeight),
      stages};
  pipeline.template run<kHeight>(totals);
}

template <Format kFormat, bool kLone, int kHeight = kTileRows>
FORERUN_INLINE void add_narrow_tiles_of(int height, const Band& band, Totals* totals) {
  if (height == kHeight) return add_narrow_tiles<kFormat, kHeight, kLone>(band, totals);
  if constexpr (kHeight > even_height(kLone ? kMinAmxRows : kTileRows + 1)) {
    add_narrow_tiles_of<kFormat, kLone, kHeight - 2>(height, band, totals);
  }
}

template <Format kFormat>
void add_narrow_band(const Band& band, Totals* totals) {
  const int height = even_height(band.rows);
  configure_tiles(height, kGroup);
  // The last tile's spare rows are computed and dropped.
  std::memset(totals + band.rows, 0, (height - 1) * sizeof(Totals));
  if (band.rows <= height) return add_narrow_tiles_of<kFormat, true>(height, band, totals);
  add_narrow_tiles_of<kFormat, false>(height, band, totals);
}

}  // namespace
}  // namespace forerun
