// Sets the shapes of AMX's eight tile registers.
#pragma once

#include "../simd/amx.h"
#include "matmul.h"

namespace forerun {
namespace {

constexpr int kTileRows = kSpareRows;

// The first tile register of each kind.
constexpr int kSumTiles = 0;
constexpr int kInputTiles = 4;
constexpr int kWeightTiles = 6;
constexpr int kTileRegisters = 8;

// Configures the tiles for `height` rows of `depth` inputs. Loading a configuration takes 200
// cycles, and reading it 20. It is read each time because another library may use AMX on this
// thread.
void configure_tiles(int height, int depth) {
  TileConfig wanted = {};
  wanted.palette = 1;
  for (int tile = 0; tile < kTileRegisters; ++tile) {
    wanted.rows[tile] = tile < kWeightTiles ? height : depth / 4;
    wanted.row_bytes[tile] = tile >= kInputTiles && tile < kWeightTiles ? depth : kLineBytes;
  }
  const TileConfig current = tile_config();
  if (std::memcmp(&current, &wanted, sizeof wanted) != 0) load_tile_config(wanted);
}

}  // namespace
}  // namespace forerun
