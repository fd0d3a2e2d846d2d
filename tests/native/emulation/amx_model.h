// Stands in for the instructions of native/simd/amx.h, so that the AMX kernels run on any
// processor. The model aborts where the processor would fault, and gives each thread its own tiles.
#pragma once

#include <cstdio>
#include <cstdlib>

namespace forerun {
namespace {

struct TileState {
  static constexpr int kTiles = 8;
  static constexpr int kRows = 16;
  static constexpr int kRowBytes = 64;

  TileConfig config;
  int8_t tiles[kTiles][kRows][kRowBytes];
};

thread_local TileState tile_state;

inline void fault_unless(bool legal, const char* rule) {
  if (legal) return;
  std::fprintf(stderr, "AMX would fault: %s\n", rule);
  std::abort();
}

struct ModelTile {
  explicit ModelTile(int tile)
      : rows(tile_state.config.rows[tile]),
        row_bytes(tile_state.config.row_bytes[tile]),
        data(tile_state.tiles[tile]) {
    fault_unless(rows > 0, "a tile must be configured on the thread that uses it");
    fault_unless(row_bytes % 4 == 0, "a tile's rows must be whole words");
  }

  int rows, row_bytes;
  int8_t (*data)[TileState::kRowBytes];
};

inline TileConfig tile_config() { return tile_state.config; }

inline void load_tile_config(const TileConfig& config) {
  fault_unless(config.palette == 1 && config.start_row == 0, "only a fresh palette 1 is modelled");
  for (uint8_t byte : config.reserved) fault_unless(byte == 0, "reserved bytes must be zero");
  for (int tile = 0; tile < int(sizeof config.rows); ++tile) {
    const int rows = config.rows[tile], row_bytes = config.row_bytes[tile];
    fault_unless(rows <= TileState::kRows && row_bytes <= TileState::kRowBytes,
                 "a tile is too big");
    fault_unless((rows == 0) == (row_bytes == 0), "a tile needs both sizes or neither");
    fault_unless(tile < TileState::kTiles || rows == 0, "there are eight tiles");
  }
  tile_state = {config, {}};
}

template <int kTile>
void zero_tile() {
  std::memset(ModelTile(kTile).data, 0, sizeof tile_state.tiles[kTile]);
}

template <int kTile>
void load_tile(const void* from, size_t stride) {
  const ModelTile tile(kTile);
  for (int row = 0; row < tile.rows; ++row) {
    std::memcpy(tile.data[row], static_cast<const uint8_t*>(from) + row * stride, tile.row_bytes);
  }
}

template <int kTile>
void store_tile(void* to, size_t stride) {
  const ModelTile tile(kTile);
  for (int row = 0; row < tile.rows; ++row) {
    std::memcpy(static_cast<uint8_t*>(to) + row * stride, tile.data[row], tile.row_bytes);
  }
}

template <int kSums, int kLeft, int kRight>
void add_tile_product() {
  static_assert(kSums != kLeft && kSums != kRight && kLeft != kRight);
  const ModelTile sums(kSums), left(kLeft), right(kRight);
  fault_unless(sums.rows == left.rows && sums.row_bytes == right.row_bytes &&
                   left.row_bytes == 4 * right.rows,
               "the shapes of a product's tiles must agree");
  for (int row = 0; row < sums.rows; ++row) {
    for (int at = 0; at < sums.row_bytes; at += 4) {
      uint32_t sum = read_unaligned<uint32_t>(sums.data[row] + at);
      for (int i = 0; i < left.row_bytes; ++i) {
        sum += left.data[row][i] * right.data[i / 4][at + i % 4];
      }
      std::memcpy(sums.data[row] + at, &sum, sizeof sum);
    }
  }
}

}  // namespace
}  // namespace forerun
