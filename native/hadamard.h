// The Hadamard rotation that lets a whole span share one scale.
//
// A few inputs are far larger than the rest, and would take up the whole quantisation range. So
// q8's inputs are multiplied by fixed signs and an orthonormal Hadamard matrix, which spreads them
// out. The weights are rotated alike when they are packed, so the product stays what it was.
#pragma once

#include "layout.h"

namespace forerun {

// Without sign flips, inputs of one sign would all add up in one element. The signs are a bent
// function of the index, so a constant vector is spread evenly.
struct alignas(64) RotationSigns {
  constexpr RotationSigns() {
    for (int i = 0; i < kSpan; ++i) values[i] = __builtin_parity(i & i >> 1 & 0x55) ? -1 : 1;
  }

  float values[kSpan] = {};
};
constexpr RotationSigns kRotationSigns;

// Calls body(first input, size as a constant, 1 / sqrt(size)) for each run of a span that is
// rotated by itself. A short span has one run for each set bit of its number of groups.
template <int kGroups = kSpanGroups, class Body>
static inline __attribute__((always_inline)) void for_each_rotated_run(int groups, Body body) {
  constexpr float kNorm = (kGroups & 10 ? 1 : 1.41421356f) / (kGroups > 2 ? 16 : 8);
  if (groups & kGroups) {
    body((groups & -2 * kGroups) * kGroup, std::integral_constant<int, kGroups * kGroup>(), kNorm);
  }
  if constexpr (kGroups > 1) for_each_rotated_run<kGroups / 2>(groups, body);
}

template <int kSize, int kDistance = 1>
static inline void butterflies(float* values) {
  for (float* pair = values; pair < values + kSize; pair += 2 * kDistance) {
    for (int i = 0; i < kDistance; ++i) {
      const float low = pair[i], high = pair[i + kDistance];
      pair[i] = low + high;
      pair[i + kDistance] = low - high;
    }
  }
  if constexpr (2 * kDistance < kSize) butterflies<kSize, 2 * kDistance>(values);
}

static inline void rotate_weights(float* span, int groups) {
  for_each_rotated_run(groups, [&](int first, auto size, float norm) {
    for (int i = first; i < first + size; ++i) span[i] *= kRotationSigns.values[i] * norm;
    butterflies<size>(span + first);
  });
}

static inline void unrotate_weights(float* span, int groups) {
  for_each_rotated_run(groups, [&](int first, auto size, float norm) {
    butterflies<size>(span + first);
    for (int i = first; i < first + size; ++i) span[i] *= kRotationSigns.values[i] * norm;
  });
}

}  // namespace forerun
