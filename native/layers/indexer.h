// Qwen4's choice of the blocks of earlier tokens that a row attends to.
#pragma once

#include "blocks.h"

namespace forerun {

struct IndexerWeights {
  Matrix query = {}, key = {};  // several heads, and one; absent if a row attends to all
  Norm query_norm = {}, key_norm = {};
  int block = 0;   // tokens
  int chosen = 0;  // whole blocks, to which the unfinished one is added
};

// It takes the room of a KV head in each page. There a slot has two rows of f16: its token's key,
// as projected, and if the token ends a block, that block's key.
class Indexer {
 public:
  Indexer(const IndexerWeights& weights, const Site& site, Rotation& rotation);

  // From the workspace's `inputs`.
  void store();
  void choose();
  // For each position, whether the row passes it over. Null if it sees all.
  const uint8_t* unseen(int row) const {
    return unseen_[row].empty() ? nullptr : unseen_[row].data();
  }

  // As KvCache::move.
  void move(const std::vector<int>& pages, const std::vector<int>& sources, int first) const;

 private:
  uint16_t* keys_at(const int* pages, int slot) const;
  void pool_block(const Row& row, const float* key, float* out);
  void choose_for(int number, float* scratch);

  const KvCache cache_;
  const IndexerWeights weights_;
  Workspace& work_;
  Rotation& rotation_;
  const int size_;
  Rows &queries_, &keys_;
  Values pooled_, cos_, sin_;
  std::vector<std::vector<uint8_t>>& unseen_;
};

}  // namespace forerun
