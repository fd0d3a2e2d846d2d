// Turns one query's scores for one block into the integer weights of the values.
//
// Sums of floats run in order of position, so the slot that holds a position leaves no trace.
#pragma once

#include "kv_products.h"

namespace forerun {
namespace {

constexpr float kNever = -__builtin_inff();

// The query without its positions from `end` on.
FORERUN_INLINE Query clipped(Query query, int end) {
  query.branch_length = larger(smaller(query.branch_length, end - query.in_line), 0);
  query.in_line = smaller(query.in_line, end);
  return query;
}

// Calls body(position, slot), both counted from `from`, for each of a branch's, in order.
template <class Body>
FORERUN_INLINE void for_each_of_branch(const Query& query, int from, Body body) {
  for (int step = larger(from - query.in_line, 0); step < query.branch_length; ++step) {
    body(query.in_line + step - from, query.branch[step] - from);
  }
}

// Puts scores by slot in order of position, both counted from `from`, and returns how many there
// are, in whole pages. Those that the query does not see become kNever, which changes no sum.
FORERUN_INLINE int by_position(const Query& query, int from, float* __restrict scores) {
  for_each_of_branch(query, from, [&](int position, int slot) { scores[position] = scores[slot]; });
  const int length = larger(query.in_line + query.branch_length - from, 0);
  for (int i = length; i < padded(length); ++i) scores[i] = kNever;
  for (int i = 0; i < smaller(query.first - from, length); ++i) scores[i] = kNever;
  if (const uint8_t* __restrict unseen = query.unseen) {
    for (int i = 0; i < length; ++i) scores[i] = unseen[from + i] ? kNever : scores[i];
  }
  return padded(length);
}

FORERUN_INLINE float peak_of(const float* scores, int count) {
  Floats even = splat(kNever), odd = even;
  for (int at = 0; at < count; at += kGroup) {
    even = most(even, load(scores + at));
    odd = most(odd, load(scores + at + kLanes));
  }
  return highest_lane(most(even, odd));
}

// 2^(x * rate) within 4e-6 of itself, for x <= 0. The power of two is kept 2^80 too small, so that
// it becomes zero at 2^-47 with no comparison.
struct Exponential {
  FORERUN_INLINE explicit Exponential(float rate) : rate(splat(rate)), floor(splat(-47 / rate)) {}

  FORERUN_INLINE Floats operator()(const Floats& x) const {
    constexpr float kLift = 0x1p80f, kShift = kRoundingShift + (127 - 80);
    constexpr float kSeries[] = {0.00957010191f, 0.0559178603f, 0.240247448f, 0.693121815f,
                                 0.999999261f};
    Floats clamped = most(floor, x);
    Floats shifted = mul_add(clamped, rate, splat(kShift));
    Floats rest = mul_add(clamped, rate, sub(splat(kShift), shifted));
    Floats series = splat(kSeries[0] * kLift);
    FORERUN_UNROLL
    for (int i = 1; i < 5; ++i) series = mul_add(series, rest, splat(kSeries[i] * kLift));
    return mul(series, as_floats(as_ints(shifted) << 23));
  }

  Floats rate, floor;
};

struct Weighing {
  float total;  // of the softmax's weights
  float scale;  // to which they can be rounded, now that they include the values' scales
};

// Replaces each score with e^(query_scale * (score - peak)) times its value's scale.
FORERUN_INLINE Weighing weigh(float* scores, const float* value_scales, int count, float peak,
                              float query_scale) {
  const Exponential exponential(query_scale * 1.44269504f);
  Floats shift = splat(peak == kNever ? 0 : peak);
  Floats total = splat(0), sum = total, largest = total;
#pragma GCC unroll 2
  for (int at = 0; at < count; at += kLanes) {
    Floats weight = exponential(sub(load(scores + at), shift));
    Floats scaled = mul(weight, load(value_scales + at));
    store(scaled, scores + at);
    total = add(total, weight);
    sum = add(sum, scaled);
    largest = most(largest, scaled);
  }
  const float by_sum = sum_lanes(sum) * (1 / kWeightSum);
  const float by_largest = highest_lane(largest) * (1 / kLargestWeight);
  return {sum_lanes(total), (by_sum > by_largest ? by_sum : by_largest) + 0x1p-120f};
}

// Writes `pages` chunks of weights by slot, `stride` chunks apart.
FORERUN_INLINE void round_weights(const Query& query, int from, const float* scaled, int count,
                                  float scale, Chunk* weights, int pages, size_t stride) {
  Floats inverse = splat(1 / scale), shift = splat(kRoundingShift);
  for (int page = 0; page < count / kPageSlots; ++page) {
    FORERUN_UNROLL
    for (int at = 0; at < kPageSlots; at += kLanes) {
      Floats shifted = mul_add(load(scaled + page * kPageSlots + at), inverse, shift);
      store_shorts(as_ints(shifted), weights[page * stride].numbers + at);
    }
  }
  for (int page = count / kPageSlots; page < pages; ++page) weights[page * stride] = {};
  const auto weight = [&](int at) -> int16_t& {
    return weights[at / kPageSlots * stride].numbers[at % kPageSlots];
  };
  // From the last one back, since a slot never lies before its position.
  for (int step = query.branch_length - 1; step >= larger(from - query.in_line, 0); --step) {
    const int16_t moved = weight(query.in_line + step - from);
    weight(query.in_line + step - from) = 0;
    weight(query.branch[step] - from) = moved;
  }
}

}  // namespace
}  // namespace forerun
