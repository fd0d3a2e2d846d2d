// Rounds queries, keys and values to integers, and writes one slot of a page.
#pragma once

#include "../kernels.h"
#include "rotation.h"

namespace forerun {
namespace {

// One head of a row, padded with zeros.
struct Head {
  // Far from where products with a softmax's weights would be denormal, which is slow.
  static constexpr float kLeastScale = 0x1p-60f;

  FORERUN_INLINE Head(const float* from, int size) : width(padded(size)) {
    const int whole = size / kGroup * kGroup;
    FORERUN_VECTORISE
    for (int i = 0; i < whole; i += kLanes) store(load(from + i), values + i);
    for (int i = whole; i < width; ++i) values[i] = i < size ? from[i] : 0;
  }

  // Keys have dimensions that are always large, which at 8 bits would coarsen the rest.
  FORERUN_INLINE void spread() {
    for (int first = 0; first < width; first += kSpan) {
      rotate_span(values + first, smaller(width - first, kSpan) / kGroup, values + first);
    }
  }

  FORERUN_INLINE float length() const {
    Floats squares = splat(0);
    for (int i = 0; i < width; i += kLanes) {
      squares = mul_add(load(values + i), load(values + i), squares);
    }
    return __builtin_sqrtf(sum_lanes(squares));
  }
  FORERUN_INLINE float peak() const { return largest_magnitude(values, width); }

  // The least bf16 that is enough.
  static FORERUN_INLINE float scale_for(float size, float room) {
    const uint32_t bits = bits_as<uint32_t>(size / room + kLeastScale) & 0x7fffffff;
    return bits_as<float>(bits >= 0x7f000000 ? 0x7fc00000 : (bits + 0xffff) & 0xffff0000);
  }

  FORERUN_INLINE void round(float scale, int first, int16_t* __restrict to) const {
    const float inverse = 1 / scale;
    FORERUN_VECTORISE
    for (int i = 0; i < kGroup; ++i) to[i] = int16_t(round_to_int(values[first + i] * inverse));
  }

  // The same for the first group, to the nearest numbers whose lowest bits spell `word`.
  FORERUN_INLINE void round_around(uint32_t word, float scale, int16_t* __restrict to) const {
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
  Head key(key_values, cache.head_dim);
  const Head value(value_values, cache.head_dim);
  if (kBytes) key.spread();
  float key_scale = Head::scale_for(kBytes ? key.peak() : key.length(), kBytes ? 127 : kKeyLength);
  float value_scale = Head::scale_for(value.peak(), kBytes ? 127 : kLargestValue);
  // Only the key's scale reports a NaN, since it is looked at only where the slot is seen.
  if (value_scale != value_scale) key_scale = value_scale, value_scale = 1;
  const uint32_t word = bits_as<uint32_t>(key_scale) >> 16 | bits_as<uint32_t>(value_scale);
  if (kBytes) std::memcpy(scale_word_at(cache, slot), &word, sizeof word);

  SlotNumbers<Number> place(cache, slot);
  for (int first = 0; first < key.width; first += kGroup) {
    int16_t numbers[kGroup];
    kBytes || first ? key.round(key_scale, first, numbers)
                    : key.round_around(word, key_scale, numbers);
    for (int i = 0; i < kGroup; i += 2) {
      const Number pair[2] = {Number(numbers[i]), Number(numbers[i + 1])};
      std::memcpy(place.key_pair(first + i), pair, sizeof pair);
    }
    value.round(value_scale, first, numbers);
    for (int i = 0; i < kGroup; ++i) place.value(first / kGroup, i) = Number(numbers[i]);
  }
}

void store_slot(const HeadCache& cache, int slot, const float* key, const float* value) {
  (cache.quantised ? store_numbers<int8_t> : store_numbers<int16_t>)(cache, slot, key, value);
}

}  // namespace
}  // namespace forerun
