// A view of the memory that holds one model's KV pages.
#pragma once

#include <vector>

#include "kernels.h"

namespace forerun {

class KvCache {
 public:
  static size_t page_bytes(int layers, int kv_heads, int head_dim);

  KvCache(int layers, int kv_heads, int head_dim, uint8_t* memory, size_t bytes);

  int pages() const { return pages_; }
  HeadCache head(int layer, int kv_head, const int* pages) const;

  // Copies slot sources[i] to slot first + i, in order, in every layer.
  void move(const std::vector<int>& pages, const std::vector<int>& sources, int first) const;

 private:
  int layers_, kv_heads_, head_dim_, pages_;
  uint16_t* memory_;
};

}  // namespace forerun
