#include "kv_cache.h"

#include <algorithm>

#include "batch.h"
#include "require.h"

namespace forerun {
namespace {

size_t halves_per_head(int head_dim) { return size_t(2) * kPageSlots * padded(head_dim); }

}  // namespace

size_t KvCache::page_bytes(int kv_heads, int head_dim) {
  return halves_per_head(head_dim) * kv_heads * sizeof(uint16_t);
}

HeadCache KvCache::head(int kv_head, const int* pages) const {
  return {base + kv_head * halves_per_head(head_dim), page_stride, pages, head_dim};
}

void KvCache::move(const std::vector<int>& pages, const std::vector<int>& sources,
                   int first) const {
  for (int kv_head = 0; kv_head < kv_heads; ++kv_head) {
    const HeadCache cache = head(kv_head, pages.data());
    int slot = first;
    for (int source : sources) {
      if (source != slot) {
        const uint16_t* from = keys_at(cache, source);
        uint16_t* to = keys_at(cache, slot);
        for (int d = 0; d < head_dim; ++d) to[d * kPageSlots] = from[d * kPageSlots];
        std::memmove(values_at(cache, slot), values_at(cache, source), head_dim * sizeof *to);
      }
      ++slot;
    }
  }
}

KvMemory::KvMemory(uint8_t* memory, size_t bytes, size_t page_bytes)
    : next_(reinterpret_cast<uint16_t*>(memory)),
      page_stride_(page_bytes / sizeof(uint16_t)),
      pages_(int(std::min<size_t>(bytes / std::max<size_t>(page_bytes, 1), INT32_MAX))) {
  require(page_bytes > 0, "a model needs a layer that keeps all of its KV");
  require(pages_ > 0, "the KV memory is smaller than one page");
  require(uintptr_t(memory) % alignof(uint16_t) == 0, "the KV memory is misaligned");
}

KvCache KvMemory::take(int kv_heads, int head_dim) {
  const KvCache cache = {next_, page_stride_, kv_heads, head_dim};
  next_ += halves_per_head(head_dim) * kv_heads;
  return cache;
}

void KvMemory::check_move(const std::vector<int>& pages, const std::vector<int>& sources,
                          int first) const {
  check_pages(pages, pages_);
  const auto held = [&](int64_t slot) {
    return slot >= 0 && size_t(slot) < pages.size() * kPageSlots;
  };
  for (size_t i = 0; i < sources.size(); ++i) {
    require(held(sources[i]) && held(first + int64_t(i)), "a slot is outside the pages");
  }
}

}  // namespace forerun
