// Splits a layer's attention into tasks for the threads.
#pragma once

#include <vector>

#include "../buffers.h"

namespace forerun {

class AttentionPlan {
 public:
  // Queries first to first + count - 1 of a KV head, numbered row by row, and the attention blocks
  // that they see.
  struct Tile {
    int kv_head, first, count;
    int first_block, blocks;
    int unfinished = 0;   // tasks still running
    size_t partials = 0;  // offset in shared_, if the tile has several tasks
  };

  // A range of a tile's attention blocks, counted from the tile's first.
  struct Task {
    int tile, first_block, blocks;
  };

  // Larger tiles share each KV read among more queries, but every thread should get several tiles.
  static int queries_per_tile(int queries, int threads) {
    return std::clamp(queries / (4 * threads), kMaxQueries / 3, kMaxQueries);
  }

  // Makes the tasks, splitting any tile that is too long to balance the threads' load.
  void split_into_tasks(int threads, int head_dim) {
    size_t all_blocks = 0, floats = 0;
    for (const Tile& tile : tiles) all_blocks += tile.blocks;
    const int max_task_blocks = int(std::max<size_t>(all_blocks / (kTasksPerThread * threads), 1));
    tasks.clear();
    unshared_floats = 0;
    for (Tile& tile : tiles) {
      const int parts = tile.unfinished = larger(ceil_div(tile.blocks, max_task_blocks), 1);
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

  // Returns true for the last of a tile's tasks to finish. That task merges, which saves a barrier.
  static bool finish_task(Tile& tile) {
    return __atomic_sub_fetch(&tile.unfinished, 1, __ATOMIC_ACQ_REL) == 0;
  }

  std::vector<Tile> tiles;
  std::vector<Task> tasks;
  size_t unshared_floats = 0;  // the largest partial results of a tile with one task

 private:
  static constexpr int kTasksPerThread = 2;

  std::vector<CacheLine> shared_;
};

}  // namespace forerun
