// Activations as the AMX products read them.
#pragma once

#include "matmul.h"

namespace forerun {
namespace {

constexpr int kTileRows = 16;
// A band is the tiles of rows that share one unpacking of the weights. Four hold a prompt's chunk.
constexpr int kBandTiles = 4;

// One group of inputs, for each row of a tile. ByteGroup says what the fields are; with its layout,
// where rows straddle cache lines, 16 rows took up to 1.1 of the time on Emerald Rapids.
template <Format kFormat>
struct alignas(kLineBytes) InputTile {
  int8_t levels[kTileRows][kGroup];
  float factors[1 + has_offsets(kFormat)][kTileRows];  // the scales, and perhaps the totals
};

// Each height has its own code, so only even ones are used.
constexpr int even_height(int rows) { return ceil_div(tile_height(rows, kTileRows), 2) * 2; }

// How rows are dealt to tiles. Prepared inputs lie as [band][group][tile of the band].
struct Tiling {
  explicit Tiling(int rows) : height(even_height(rows)), tiles(ceil_div(rows, height)) {}

  int band_tiles(int first_tile) const { return smaller(kBandTiles, tiles - first_tile); }

  int height, tiles;
};

template <Format kFormat>
InputTile<kFormat>* band_inputs(const Prepared& prepared, int first_tile) {
  static_assert(kTileRows <= kMaxTileRows);
  // No tile is less than half as tall as it could be.
  static_assert(sizeof(InputTile<kFormat>) <= kTileRows / 2 * kMaxPreparedGroupBytes);
  return reinterpret_cast<InputTile<kFormat>*>(prepared.data) +
         size_t(first_tile) * prepared.groups;
}

template <Format kFormat>
void prepare_tiles(const Prepared& into, int row, const float* values, int first, int count) {
  const Tiling tiling(into.rows);
  const int tile = row / tiling.height, place = row % tiling.height;
  const int first_tile = tile - tile % kBandTiles, band_tiles = tiling.band_tiles(first_tile);
  InputTile<kFormat>* inputs = band_inputs<kFormat>(into, first_tile) + tile % kBandTiles;
  // The last tile's spare rows are computed and dropped. Stale factors there could be subnormal,
  // which is very slow, so they get the last row's.
  const int end = row == into.rows - 1 ? tiling.height : place + 1;
  for (int group = first; group < first + count; ++group) {
    ByteGroup<kFormat> rounded;
    rounded.set(values + group * kGroup);
    InputTile<kFormat>& input = inputs[size_t(group) * band_tiles];
    std::memcpy(input.levels[place], rounded.levels, kGroup);
    for (int at = place; at < end; ++at) {
      input.factors[0][at] = rounded.scale;
      if constexpr (has_offsets(kFormat)) input.factors[1][at] = rounded.total;
    }
  }
}

}  // namespace
}  // namespace forerun
