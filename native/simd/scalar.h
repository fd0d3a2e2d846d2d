// The vector primitives as plain loops: the fallback, and the twin that tests compare others with.
#pragma once

#include "inputs.h"

namespace forerun {
namespace {

constexpr int kPrefetchBytes = 2048;
constexpr int kQ8Rows = 4;
constexpr int kQ4Rows = 4;
constexpr int kBf16Rows = 4;
constexpr int kAttentionRows = 4;
constexpr int kWideAttentionRows = 2;

struct Floats {
  float lanes[kLanes];
};

template <class Lane>
inline Floats each_lane(Lane lane) {
  Floats result;
  for (int i = 0; i < kLanes; ++i) result.lanes[i] = lane(i);
  return result;
}

inline Floats splat(float value) {
  return each_lane([&](int) { return value; });
}
inline Floats load(const float* from) {
  return each_lane([&](int i) { return from[i]; });
}
inline void store(const Floats& values, float* to) {
  std::memcpy(to, values.lanes, sizeof values.lanes);
}
inline Floats add(const Floats& a, const Floats& b) {
  return each_lane([&](int i) { return a.lanes[i] + b.lanes[i]; });
}
inline Floats mul(const Floats& a, const Floats& b) {
  return each_lane([&](int i) { return a.lanes[i] * b.lanes[i]; });
}
inline Floats mul_add(const Floats& a, const Floats& b, const Floats& c) {
  return each_lane([&](int i) { return __builtin_fmaf(a.lanes[i], b.lanes[i], c.lanes[i]); });
}

inline uint16_t word_at(const void* words, int index) {
  return read_unaligned<uint16_t>(static_cast<const uint8_t*>(words) + index * 2);
}
inline Floats load_halves(const void* from) {
  return each_lane([&](int i) { return half_to_float(word_at(from, i)); });
}
inline void store_halves(const Floats& values, uint16_t* to) {
  for (int i = 0; i < kLanes; ++i) to[i] = float_to_half(values.lanes[i]);
}
inline Floats load_even_bf16(const uint8_t* pairs) {
  return each_lane([&](int i) { return bf16_to_float(word_at(pairs, 2 * i)); });
}
inline Floats load_odd_bf16(const uint8_t* pairs) {
  return each_lane([&](int i) { return bf16_to_float(word_at(pairs, 2 * i + 1)); });
}

// The exact integer product of one block's weights with each row's levels.
template <int kRows, Format kFormat>
inline void dot(const Block& block, const ByteGroup<kFormat>* inputs, Floats (&dots)[kRows]) {
  for (int lane = 0; lane < kLanes; ++lane) {
    int16_t levels[kGroup];
    FORERUN_UNROLL
    for (int i = 0; i < kGroup; ++i) levels[i] = int16_t(stored_level<kFormat>(block, lane, i));
    for (int row = 0; row < kRows; ++row) {
      int32_t sum = inputs[row].start;
      for (int i = 0; i < kGroup; ++i) sum += levels[i] * inputs[row].levels[i];
      dots[row].lanes[lane] = float(sum);
    }
  }
}

}  // namespace
}  // namespace forerun
