#include "kv_cache.h"

#include <algorithm>

#include "batch.h"
#include "require.h"

namespace forerun {
namespace {

size_t halves_per_head(int head_dim) { return size_t(2) * kPageSlots * padded(head_dim); }

}  // namespace

size_t KvCache::page_bytes(int layers, int kv_heads, int head_dim) {
  return halves_per_head(head_dim) * layers * kv_heads * sizeof(uint16_t);
}

KvCache::KvCache(int layers, int kv_heads, int head_dim, uint8_t* memory, size_t bytes)
    : layers_(layers),
      kv_heads_(kv_heads),
      head_dim_(head_dim),
      pages_(int(std::min<size_t>(bytes / page_bytes(layers, kv_heads, head_dim), INT32_MAX))),
      memory_(reinterpret_cast<uint16_t*>(memory)) {
  require(pages_ > 0, "the KV memory is smaller than one page");
  require(uintptr_t(memory) % alignof(uint16_t) == 0, "the KV memory is misaligned");
}

HeadCache KvCache::head(int layer, int kv_head, const int* pages) const {
  const size_t halves = halves_per_head(head_dim_);
  return {memory_ + (size_t(layer) * kv_heads_ + kv_head) * halves, halves * layers_ * kv_heads_,
          pages, head_dim_};
}

void KvCache::move(const std::vector<int>& pages, const std::vector<int>& sources,
                   int first) const {
  check_pages(pages, pages_);
  const auto held = [&](int64_t slot) {
    return slot >= 0 && size_t(slot) < pages.size() * kPageSlots;
  };
  for (size_t i = 0; i < sources.size(); ++i) {
    require(held(sources[i]) && held(first + int64_t(i)), "a slot is outside the pages");
  }
  for (int index = 0; index < layers_ * kv_heads_; ++index) {
    const HeadCache cache = head(index / kv_heads_, index % kv_heads_, pages.data());
    int slot = first;
    for (int source : sources) {
      if (source != slot) {
        const uint16_t* from = keys_at(cache, source);
        uint16_t* to = keys_at(cache, slot);
        for (int d = 0; d < head_dim_; ++d) to[d * kPageSlots] = from[d * kPageSlots];
        std::memmove(values_at(cache, slot), values_at(cache, source), head_dim_ * sizeof *to);
      }
      ++slot;
    }
  }
}

}  // namespace forerun
