// The layout of a KV page. Functions here are static for the reason that layout.h gives.
//
// For each layer and KV head there is a piece of keys, and then a piece of values. A piece has a
// patch for each 32 dimensions, the last padded with zeros. A patch of keys is [pair of
// dimensions][slot][2], and one of values is [pair of slots][dimension][2], where a slot's partner
// is the one 16 further on. An integer dot product adds up each such pair. The numbers are signed,
// and have 16 bits, or 8 in a quantised cache.
//
// A slot has two scales of its own, so that its bytes depend on no other slot. They are bf16: the
// key's in the low half of a word, and the value's in the high. In a quantised cache the slots'
// words lie between the two pieces. At 16 bits the word takes no extra room: it is hidden in the
// lowest bits of the key's first 32 numbers.
#pragma once

#include "layout.h"

namespace forerun {

constexpr int kPageSlots = 32;

// Keys and queries are scaled to this L2 norm, so that no dot product exceeds 2^31. The margin is
// for rounding. On Zen 5, 8-bit queries, keys, weights and values gave 1.35 times the KL
// divergence, and could save at most 13% of the prefill of 8,000 tokens.
constexpr float kMaxKeyNorm = 32000;
// Values use 14 of their 16 bits, so that kMaxValue * kMaxWeightSum is under 2^31.
constexpr float kMaxValue = 8191;
constexpr float kMaxWeight = 32767;      // one softmax weight
constexpr float kMaxWeightSum = 262000;  // a query's weights in one attention block

static constexpr size_t piece_bytes(int head_dim, bool quantised) {
  return size_t(padded(head_dim)) * kPageSlots * (quantised ? 1 : 2);
}
static constexpr size_t scale_word_bytes(bool quantised) { return quantised * kPageSlots * 4; }
static constexpr size_t head_page_bytes(int head_dim, bool quantised) {
  return 2 * piece_bytes(head_dim, quantised) + scale_word_bytes(quantised);
}

// One KV head of one layer of one sequence.
struct HeadCache {
  uint8_t* base;  // this head's keys in page 0
  size_t page_stride;
  const int* pages;
  int head_dim;
  bool quantised;
};

static inline uint8_t* key_piece(const HeadCache& cache, int slot) {
  return cache.base + cache.pages[slot / kPageSlots] * cache.page_stride;
}
static inline size_t values_offset(const HeadCache& cache) {
  return piece_bytes(cache.head_dim, cache.quantised) + scale_word_bytes(cache.quantised);
}
static inline uint8_t* scale_word_at(const HeadCache& cache, int slot) {
  return key_piece(cache, slot) + piece_bytes(cache.head_dim, true) + slot % kPageSlots * 4;
}

// Counted in numbers, not bytes: a patch's size, and the distance from one of its pairs to the
// next.
constexpr int kPatchNumbers = kGroup * kPageSlots;
constexpr int kPairStride = 2 * kPageSlots;

namespace {

// Addresses a slot's key and value. `Number` is int16_t, or int8_t in a quantised cache.
template <class Number>
class SlotNumbers {
 public:
  FORERUN_INLINE SlotNumbers(const HeadCache& cache, int slot)
      : keys_(reinterpret_cast<Number*>(key_piece(cache, slot)) + slot % kPageSlots * 2),
        values_(reinterpret_cast<Number*>(key_piece(cache, slot) + values_offset(cache)) +
                slot % kLanes * kPairStride + slot % kPageSlots / kLanes) {}

  // The key's numbers for an even `dimension` and the one after it.
  FORERUN_INLINE Number* key_pair(size_t dimension) const {
    return keys_ + dimension / 2 * kPairStride;
  }
  FORERUN_INLINE Number& value(size_t patch, size_t dimension) const {
    return values_[patch * kPatchNumbers + 2 * dimension];
  }

 private:
  Number *keys_, *values_;
};

}  // namespace
}  // namespace forerun
