// The vector primitives as plain loops: the fallback, and the twin that tests compare others with.
#pragma once

#include "inputs.h"

namespace forerun {
namespace {

constexpr int kPrefetchBytes = 2048, kPrefetchLevel = 1;
constexpr int kQ8Rows = 4;
constexpr int kNarrowRows = 4;
constexpr int kFloatRows = 4;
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

inline Floats load_int8(const uint8_t* from) {
  return each_lane([&](int i) { return float(int8_t(from[i])); });
}

inline Floats load_powers(const uint8_t* exponents) {
  return each_lane([&](int i) { return power_of_two(exponents[i]); });
}

template <>
struct LookUp<4> {
  static uint32_t apply(const Levels& table, uint32_t places) {
    uint32_t levels = 0;
    for (int shift = 0; shift < 32; shift += 8) {
      levels |= uint32_t(table.bytes[places >> shift & 15]) << shift;
    }
    return levels;
  }
};

// The exact integer product of one part of a block's weights with each row's inputs.
template <int kPart, int kRows, class Input>
inline void dot(const Block& block, const Input* inputs, Floats (&dots)[kRows]) {
  constexpr Format kFormat = Input::kWeights;
  constexpr int kCount = kQuadsPerPart<kFormat>;
  for (int lane = 0; lane < kLanes; ++lane) {
    uint32_t quads[kCount];
    for (int i = 0; i < kCount; ++i) {
      quads[i] = load_levels<kFormat, uint32_t>(block, kPart * kCount + i, lane);
    }
    const uint8_t* levels = reinterpret_cast<const uint8_t*>(quads);
    for (int row = 0; row < kRows; ++row) {
      int64_t sum = inputs[row].start(kPart);
      for (int i = 0; i < 4 * kCount; ++i) {
        sum += levels[i] * inputs[row].value(kPart * 4 * kCount + i);
      }
      dots[row].lanes[lane] = float(sum);
    }
  }
}

}  // namespace
}  // namespace forerun
