#include "kv_cache.h"

#include <algorithm>

#include "batch.h"
#include "require.h"

namespace forerun {
namespace {

template <class Number>
void copy_slot(const HeadCache& cache, int from, int to) {
  const SlotNumbers<Number> source(cache, from), target(cache, to);
  for (int first = 0; first < cache.head_dim; first += kGroup) {
    for (int i = 0; i < kGroup; i += 2) {
      std::memcpy(target.key_pair(first + i), source.key_pair(first + i), 2 * sizeof(Number));
    }
    for (int i = 0; i < kGroup; ++i)
      target.value(first / kGroup, i) = source.value(first / kGroup, i);
  }
  if (cache.quantised) std::memcpy(scale_word_at(cache, to), scale_word_at(cache, from), 4);
}

}  // namespace

size_t KvCache::page_bytes(int kv_heads, int head_dim, bool quantised) {
  return head_page_bytes(head_dim, quantised) * kv_heads;
}

HeadCache KvCache::head(int kv_head, const int* pages) const {
  return {base + page_bytes(kv_head, head_dim, quantised), page_stride, pages, head_dim, quantised};
}

void KvCache::move(const std::vector<int>& pages, const std::vector<int>& sources,
                   int first) const {
  const auto copy = quantised ? copy_slot<int8_t> : copy_slot<int16_t>;
  for (int kv_head = 0; kv_head < kv_heads; ++kv_head) {
    const HeadCache cache = head(kv_head, pages.data());
    int slot = first;
    for (int source : sources) {
      if (source != slot) copy(cache, source, slot);
      ++slot;
    }
  }
}

KvMemory::KvMemory(uint8_t* memory, size_t bytes, size_t page_bytes)
    : next_(memory),
      page_stride_(page_bytes),
      pages_(int(std::min<size_t>(bytes / std::max<size_t>(page_bytes, 1), INT32_MAX))) {
  require(page_bytes > 0, "a model needs a layer that keeps all of its KV");
  require(pages_ > 0, "the KV memory is smaller than one page");
  require(uintptr_t(memory) % alignof(float) == 0, "the KV memory is misaligned");
}

KvCache KvMemory::take(int kv_heads, int head_dim, bool quantised) {
  const KvCache cache = {next_, page_stride_, kv_heads, head_dim, quantised};
  next_ += KvCache::page_bytes(kv_heads, head_dim, quantised);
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
