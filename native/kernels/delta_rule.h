// The gated delta rule, written over the primitives of whichever simd/ header was included first.
//
// Prefill, draft tokens and replays all use this one step, so they give the same bits.
#pragma once

#include "../kernels.h"

namespace forerun {
namespace {

// Even and odd rows have a sum each: with fewer chains, multiply-adds wait for each other.
struct StripSums {
  Floats sums[2][kSides] = {};

  FORERUN_INLINE Floats total(int half) const { return add(sums[0][half], sums[1][half]); }
};

// Calls body(row, half, that half's sum) over a strip. `rows` must be even.
template <class Body>
FORERUN_INLINE StripSums sweep_strip(int rows, Body body) {
  StripSums found;
  for (int row = 0; row < rows; row += 2) {
    FORERUN_UNROLL
    for (int i = 0; i < 4; ++i) body(row + i / 2, i % 2, found.sums[i / 2][i % 2]);
  }
  return found;
}

void delta_step(const DeltaStep& step, int key_dim, int column, const float* from, float* to,
                float* out) {
  const float *key = step.key, *query = step.query;
  const StripSums recalled = sweep_strip(key_dim, [&](int row, int half, Floats& sum) {
    sum = mul_add(load(from + row * kGroup + half * kLanes), splat(key[row]), sum);
  });
  const auto correction = [&](int half) {
    const Floats value = load(step.value + column + half * kLanes);
    return mul(mul_add(recalled.total(half), splat(-step.decay), value), splat(step.rate));
  };
  const Floats deltas[2] = {correction(0), correction(1)}, decay = splat(step.decay);
  const auto update = [&](int row, int half) {
    const int at = row * kGroup + half * kLanes;
    const Floats state = mul_add(splat(key[row]), deltas[half], mul(load(from + at), decay));
    store(state, to + at);
    return state;
  };
  if (!out) {
    sweep_strip(key_dim, [&](int row, int half, Floats&) { update(row, half); });
    return;
  }
  const StripSums results = sweep_strip(key_dim, [&](int row, int half, Floats& sum) {
    sum = mul_add(update(row, half), splat(query[row]), sum);
  });
  for (int half = 0; half < 2; ++half) store(results.total(half), out + column + half * kLanes);
}

}  // namespace
}  // namespace forerun
