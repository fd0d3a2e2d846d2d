// Shares a layer's attention out among threads.
#pragma once

#include <vector>

#include "../buffers.h"

namespace forerun {

class AttentionPlan {
 public:
  // Queries first to first + count - 1 of a KV head, numbered row by row, and the blocks they see.
  struct Tile {
    int kv_head, first, count;
    int first_block, blocks;
    int unfinished = 0;   // of its tasks
    size_t partials = 0;  // where its own lie, if it has several tasks
  };

  // Some of a tile's blocks, counted from its first.
  struct Task {
    int tile, first_block, blocks;
  };

  // More queries share each reading of the cache, as long as every thread gets several tiles.
  static int queries_a_tile(int queries, int threads) {
    return std::clamp(queries / (4 * threads), kMaxQueries / 3, kMaxQueries);
  }

  // Cuts the tiles that are too long for every thread to get its share.
  void divide(int threads, int head_dim) {
    size_t all_blocks = 0, floats = 0;
    for (const Tile& tile : tiles) all_blocks += tile.blocks;
    const int longest = int(std::max<size_t>(all_blocks / (kTasksPerThread * threads), 1));
    tasks.clear();
    unshared_floats = 0;
    for (Tile& tile : tiles) {
      const int parts = tile.unfinished = larger(ceil_div(tile.blocks, longest), 1);
      for (int part = 0; part < parts; ++part) {
        const int first = tile.blocks * part / parts, end = tile.blocks * (part + 1) / parts;
        tasks.push_back({int(&tile - tiles.data()), first, end - first});
      }
      const size_t own = size_t(tile.blocks) * tile.count * partial_floats(head_dim);
      tile.partials = floats;
      if (parts > 1) floats += own;
      if (parts == 1) unshared_floats = std::max(unshared_floats, own);
    }
    if (shared_.size() * kLanes < floats) shared_.resize(floats / kLanes);
  }

  float* shared_partials(const Tile& tile) { return floats_of(shared_) + tile.partials; }

  // True for the last of a tile's tasks. That one merges, which spares all threads a barrier.
  static bool finish_task(Tile& tile) {
    return __atomic_sub_fetch(&tile.unfinished, 1, __ATOMIC_ACQ_REL) == 0;
  }

  std::vector<Tile> tiles;
  std::vector<Task> tasks;
  size_t unshared_floats = 0;  // of the partial results of any tile that has one task

 private:
  static constexpr int kTasksPerThread = 2;

  std::vector<CacheLine> shared_;
};

}  // namespace forerun
