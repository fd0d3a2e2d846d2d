// Qwen4's indexer, which chooses the runs of earlier tokens (index blocks) that a row attends to.
#pragma once

#include "sublayers.h"

namespace forerun {

struct IndexerWeights {
  Matrix query = {}, key = {};  // several query heads, one key head; absent without an indexer
  Norm query_norm = {}, key_norm = {};
  int block_size = 0;  // tokens in an index block
  int chosen = 0;      // whole index blocks that a row sees, besides the unfinished one
};

// The indexer takes the room of one KV head in each page. There a slot has two rows of f16: its
// token's key, as projected, and, if the token ends an index block, that block's pooled key.
class Indexer {
 public:
  Indexer(const IndexerWeights& weights, const LayerSetup& setup, RopeTable& rope_table);

  // Projects the workspace's `inputs` to queries and keys, and caches the keys.
  void store();
  void choose();
  // The row's mask, which is nonzero for each position to ignore. Null if the row sees them all.
  const uint8_t* masked(int row) const {
    return masked_[row].empty() ? nullptr : masked_[row].data();
  }

  // Copies slots as KvCache::move does.
  void move(const std::vector<int>& pages, const std::vector<int>& sources, int first) const;

 private:
  uint16_t* keys_at(const int* pages, int slot) const;
  void pool_block(const Row& row, const float* key, float* out);
  void choose_for(int row_index, float* scratch);

  const KvCache cache_;
  const IndexerWeights weights_;
  Workspace& work_;
  RopeTable& rope_table_;
  const int size_;
  RowBuffer &queries_, &keys_;
  Values pooled_, cos_, sin_;
  std::vector<std::vector<uint8_t>>& masked_;
};

}  // namespace forerun
