// What a KV page holds. Functions here are static for the reason that layout.h gives.
//
// For each layer and KV head there is a piece of keys, as [pair of dimensions][slot][2], and then a
// piece of values, as [pair of slots][dimension][2]: the pairs that an integer dot product adds up.
// The dimension is padded to a multiple of kGroup. The numbers are signed, and have 16 bits, or 8
// in a quantised cache.
//
// A slot has two scales of its own, so that its bytes depend on no other slot. They are bf16: the
// key's in the low half of a word, and the value's in the high. In a quantised cache the slots'
// words lie between the two pieces. At 16 bits a word takes no room: its bits are the lowest ones
// of the key's first 32 numbers.
#pragma once

#include "layout.h"

namespace forerun {

constexpr int kPageSlots = 32;

// A key and a query are scaled by their lengths, so that no product of the two passes 2^31. The
// room is for rounding.
constexpr float kKeyLength = 32000;
// Values leave two bits to the sum of the weights that multiply them.
constexpr float kLargestValue = 8191, kLargestWeight = 32767, kWeightSum = 262000;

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

// A slot's first number. The key's next pair is kKeyStride further on, and the value's next number
// two. `Number` is int16_t, or int8_t in a quantised cache.
constexpr int kKeyStride = 2 * kPageSlots;
template <class Number>
static inline Number* key_at(const HeadCache& cache, int slot) {
  return reinterpret_cast<Number*>(key_piece(cache, slot)) + slot % kPageSlots * 2;
}
template <class Number>
static inline Number* value_at(const HeadCache& cache, int slot) {
  return reinterpret_cast<Number*>(key_piece(cache, slot) + values_offset(cache)) +
         slot % kPageSlots / 2 * 2 * padded(cache.head_dim) + slot % 2;
}

}  // namespace forerun
