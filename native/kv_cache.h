// Views of the memory that holds one model's KV pages. A page has a share for each layer.
#pragma once

#include <vector>

#include "kernels.h"

namespace forerun {

// One layer's share of every page.
struct KvCache {
  static size_t page_bytes(int kv_heads, int head_dim, bool quantised = false);

  HeadCache head(int kv_head, const int* pages) const;

  // Copies slot sources[i] to slot first + i, in order.
  void move(const std::vector<int>& pages, const std::vector<int>& sources, int first) const;

  uint8_t* base;  // in page 0
  size_t page_stride;
  int kv_heads, head_dim;
  bool quantised = false;
};

class KvMemory {
 public:
  KvMemory(uint8_t* memory, size_t bytes, size_t page_bytes);

  int pages() const { return pages_; }

  // Allocates the next layer's share of every page.
  KvCache take(int kv_heads, int head_dim, bool quantised = false);

  void check_move(const std::vector<int>& pages, const std::vector<int>& sources, int first) const;

 private:
  uint8_t* next_;
  size_t page_stride_;
  int pages_;
};

}  // namespace forerun
