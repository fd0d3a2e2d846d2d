// Writes one slot's key and value into a page.
#pragma once

#include "../kernels.h"
#include "../simd/inputs.h"

namespace forerun {
namespace {

void store_as_halves(const HeadCache& cache, int slot, const float* key, const float* value) {
  uint16_t* keys = keys_at(cache, slot);
  uint16_t* values = values_at(cache, slot);
  for (int first = 0; first < cache.head_dim; first += kLanes) {
    const int count = smaller(kLanes, cache.head_dim - first);
    const auto load_some = [&](const float* from) {
      if (count == kLanes) return load(from + first);
      float some[kLanes] = {};
      std::memcpy(some, from + first, count * sizeof(float));
      return load(some);
    };
    uint16_t halves[kLanes];
    store_halves(load_some(key), halves);
    for (int i = 0; i < count; ++i) keys[(first + i) * kPageSlots] = halves[i];
    store_halves(load_some(value), values + first);
  }
}

// A slot has scales of its own, so that its bytes depend on no other slot.
FORERUN_INLINE void quantise(const float* from, int size, uint8_t* levels, size_t stride,
                             float* scales) {
  for (int first = 0; first < size; first += kGroup) {
    float group[kGroup] = {};
    std::memcpy(group, from + first, smaller(kGroup, size - first) * sizeof(float));
    ByteGroup<Format::q8> rounded;
    rounded.set(group);
    scales[first / kGroup * kPageSlots] = rounded.scale;
    for (int i = 0; i < kGroup; ++i) levels[(first + i) * stride] = uint8_t(rounded.levels[i]);
  }
}

void store_slot(const HeadCache& cache, int slot, const float* key, const float* value) {
  if (!cache.quantised) return store_as_halves(cache, slot, key, value);
  quantise(key, cache.head_dim, keys_at<uint8_t>(cache, slot), kPageSlots,
           scales_at(cache, key_piece(cache, slot), slot));
  quantise(value, cache.head_dim, values_at<uint8_t>(cache, slot), 1,
           scales_at(cache, value_piece(cache, slot), slot));
}

}  // namespace
}  // namespace forerun
