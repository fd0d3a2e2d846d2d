// The rotation of hadamard.h, vectorised for activations.
#pragma once

#include "../hadamard.h"

namespace forerun {
namespace {

// 1 in the lanes that get a pair's sum, and -1 in those that get its difference.
template <int kDistance>
struct ButterflySigns {
  constexpr ButterflySigns() {
    for (int lane = 0; lane < kLanes; ++lane) values[lane] = lane & kDistance ? -1 : 1;
  }

  float values[kLanes] = {};
};

template <int kDistance = 1>
FORERUN_INLINE Floats lane_butterflies(const Floats& values) {
  static constexpr ButterflySigns<kDistance> kSigns;
  Floats mixed = mul_add(values, load(kSigns.values), swapped<kDistance>(values));
  if constexpr (2 * kDistance < kLanes) return lane_butterflies<2 * kDistance>(mixed);
  return mixed;
}

// `from` and `to` may be the same.
void rotate_span(const float* from, int groups, float* to) {
  for_each_rotated_run(groups, [&](int first, auto size, float norm) FORERUN_LAMBDA {
    constexpr int kCount = size / kLanes;
    Floats values[kCount];
    FORERUN_UNROLL
    for (int i = 0; i < kCount; ++i) {
      Floats signs = mul(load(kRotationSigns.values + first + i * kLanes), splat(norm));
      values[i] = lane_butterflies(mul(load(from + first + i * kLanes), signs));
    }
    FORERUN_UNROLL
    for (int stage = 0; stage < __builtin_ctz(kCount); ++stage) {
      FORERUN_UNROLL
      for (int i = 0; i < kCount; ++i) {
        if (i >> stage & 1) continue;
        Floats low = values[i], high = values[i | 1 << stage];
        values[i] = add(low, high);
        values[i | 1 << stage] = sub(low, high);
      }
    }
    FORERUN_UNROLL
    for (int i = 0; i < kCount; ++i) store(values[i], to + first + i * kLanes);
  });
}

}  // namespace
}  // namespace forerun
