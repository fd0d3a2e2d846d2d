// Rounds queries, keys and values to integers, and writes one slot of a page.
#pragma once

#include "../kernels.h"
#include "rotation.h"

namespace forerun {
namespace {

// One attention head's query, key or value for one row, padded with zeros.
struct HeadVector {
  // Keeps products with the softmax's weights far from the denormals, which are slow.
  static constexpr float kMinScale = 0x1p-60f;

  FORERUN_INLINE HeadVector(const float* from, int size) : width(padded(size)) {
    const int whole = size / kGroup * kGroup;
    FORERUN_VECTORISE
    for (int i = 0; i < whole; i += kLanes) store(load(from + i), values + i);
    for (int i = whole; i < width; ++i) values[i] = i < size ? from[i] : 0;
  }

  // Spreads out the keys' outlier dimensions, which at 8 bits would coarsen the rest.
  FORERUN_INLINE void apply_hadamard() {
    for (int first = 0; first < width; first += kSpan) {
      rotate_span(values + first, smaller(width - first, kSpan) / kGroup, values + first);
    }
  }

  FORERUN_INLINE float l2_norm() const {
    Floats squares = splat(0);
    for (int i = 0; i < width; i += kLanes) {
      squares = mul_add(load(values + i), load(values + i), squares);
    }
    return __builtin_sqrtf(sum_lanes(squares));
  }
  FORERUN_INLINE float peak() const { return largest_magnitude(values, width); }

  // The smallest bf16 scale that brings `size` within `limit`.
  static FORERUN_INLINE float scale_for(float size, float limit) {
    const uint32_t bits = bits_as<uint32_t>(size / limit + kMinScale) & 0x7fffffff;
    return bits_as<float>(bits >= 0x7f000000 ? 0x7fc00000 : (bits + 0xffff) & 0xffff0000);
  }

  FORERUN_INLINE void round(float scale, int first, int16_t* __restrict to) const {
    const float inverse = 1 / scale;
    FORERUN_VECTORISE
    for (int i = 0; i < kGroup; ++i) to[i] = int16_t(round_to_int(values[first + i] * inverse));
  }

  // Like `round` for the first group, but to the nearest numbers whose lowest bits encode `word`.
  FORERUN_INLINE void round_with_word(uint32_t word, float scale, int16_t* __restrict to) const {
    const float inverse = 0.5f / scale;
    FORERUN_VECTORISE
    for (int i = 0; i < kGroup; ++i) {
      const int32_t bit = word >> (i % 2 * 16 + i / 2) & 1;
      to[i] = int16_t(2 * uint32_t(round_to_int(values[i] * inverse - 0.5f * float(bit))) + bit);
    }
  }

  const int width;
  alignas(kLineBytes) float values[kMaxHeadDim];
};

template <class Number>
void store_numbers(const HeadCache& cache, int slot, const float* key_values,
                   const float* value_values) {
  constexpr bool kBytes = sizeof(Number) == 1;
  HeadVector key(key_values, cache.head_dim);
  const HeadVector value(value_values, cache.head_dim);
  if (kBytes) key.apply_hadamard();
  float key_scale =
      HeadVector::scale_for(kBytes ? key.peak() : key.l2_norm(), kBytes ? 127 : kMaxKeyNorm);
  float value_scale = HeadVector::scale_for(value.peak(), kBytes ? 127 : kMaxValue);
  // Only the key's scale carries a NaN, since a key's score is ignored where the slot is masked.
  if (value_scale != value_scale) key_scale = value_scale, value_scale = 1;
  const uint32_t word = bits_as<uint32_t>(key_scale) >> 16 | bits_as<uint32_t>(value_scale);
  if (kBytes) std::memcpy(scale_word_at(cache, slot), &word, sizeof word);

  SlotNumbers<Number> destination(cache, slot);
  for (int first = 0; first < key.width; first += kGroup) {
    int16_t numbers[kGroup];
    kBytes || first ? key.round(key_scale, first, numbers)
                    : key.round_with_word(word, key_scale, numbers);
    for (int i = 0; i < kGroup; i += 2) {
      const Number pair[2] = {Number(numbers[i]), Number(numbers[i + 1])};
      std::memcpy(destination.key_pair(first + i), pair, sizeof pair);
    }
    value.round(value_scale, first, numbers);
    for (int i = 0; i < kGroup; ++i) destination.value(first / kGroup, i) = Number(numbers[i]);
  }
}

void store_slot(const HeadCache& cache, int slot, const float* key, const float* value) {
  (cache.quantised ? store_numbers<int8_t> : store_numbers<int16_t>)(cache, slot, key, value);
}

}  // namespace
}  // namespace forerun
