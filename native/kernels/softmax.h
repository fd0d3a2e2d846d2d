// Turns one query's scores for one attention block into the integer weights of the values.
//
// Sums of floats run in order of position, so the slot that holds a position does not affect the
// result.
#pragma once

#include "kv_products.h"

namespace forerun {
namespace {

constexpr float kMaskedScore = -__builtin_inff();

// The query without its positions from `end` on.
FORERUN_INLINE Query clipped(Query query, int end) {
  query.branch_length = larger(smaller(query.branch_length, end - query.linear_end), 0);
  query.linear_end = smaller(query.linear_end, end);
  return query;
}

// Calls body(position, slot), both counted from `from`, for each token of the query's branch in
// order.
template <class Body>
FORERUN_INLINE void for_each_branch_token(const Query& query, int from, Body body) {
  for (int step = larger(from - query.linear_end, 0); step < query.branch_length; ++step) {
    body(query.linear_end + step - from, query.branch[step] - from);
  }
}

// Reorders scores from slot order to position order, both counted from `from`, and returns their
// count rounded up to whole pages. Scores that the query does not see become kMaskedScore, which
// changes no sum.
FORERUN_INLINE int by_position(const Query& query, int from, float* __restrict scores) {
  for_each_branch_token(query, from,
                        [&](int position, int slot) { scores[position] = scores[slot]; });
  const int length = larger(query.linear_end + query.branch_length - from, 0);
  for (int i = length; i < padded(length); ++i) scores[i] = kMaskedScore;
  for (int i = 0; i < smaller(query.first - from, length); ++i) scores[i] = kMaskedScore;
  if (const uint8_t* __restrict masked = query.masked) {
    for (int i = 0; i < length; ++i) scores[i] = masked[from + i] ? kMaskedScore : scores[i];
  }
  return padded(length);
}

FORERUN_INLINE float peak_of(const float* scores, int count) {
  Floats even = splat(kMaskedScore), odd = even;
  for (int at = 0; at < count; at += kGroup) {
    even = maximum(even, load(scores + at));
    odd = maximum(odd, load(scores + at + kLanes));
  }
  return highest_lane(maximum(even, odd));
}

// Replaces scores with e^(query_scale * (score - peak)) times their values' scales.
class SoftmaxWeigher {
 public:
  FORERUN_INLINE SoftmaxWeigher(float peak, float query_scale)
      : peak_(splat(peak == kMaskedScore ? 0 : peak)),
        rate_(splat(query_scale * kLog2E)),
        floor_(splat(-47 / kLog2E / query_scale)) {}

  FORERUN_INLINE void weigh(float* scores, const float* value_scales, int count) {
    // Several vectors take each step together, since one vector's steps depend on each other.
    constexpr int kBatch = larger(kRegisterCount / 4 / kRegisters, 2);
    int at = 0;
    for (; at + kBatch * kLanes <= count; at += kBatch * kLanes) {
      weigh<kBatch>(scores + at, value_scales + at);
    }
    for (; at < count; at += kGroup) weigh<2>(scores + at, value_scales + at);
  }

  // The softmax's denominator: the sum of the weights without the values' scales.
  FORERUN_INLINE float total() const { return sum_lanes(total_); }

  // The scale with which the scaled weights round within kMaxWeight and kMaxWeightSum.
  FORERUN_INLINE float scale() const {
    const float by_sum = sum_lanes(sum_) * (1 / kMaxWeightSum);
    const float by_largest = highest_lane(largest_) * (1 / kMaxWeight);
    return (by_sum > by_largest ? by_sum : by_largest) + 0x1p-120f;
  }

 private:
  static constexpr float kLog2E = 1.44269504f;

  // The series is within 4e-6 of 2^x. The whole power of two is kept 2^80 too small, so that it
  // becomes zero at 2^-47 with no comparison.
  template <int kCount>
  FORERUN_INLINE void weigh(float* __restrict scores, const float* __restrict value_scales) {
    constexpr float kLift = 0x1p80f, kShift = kRoundingShift + (127 - 80);
    constexpr float kSeries[] = {0.00957010191f, 0.0559178603f, 0.240247448f, 0.693121815f,
                                 0.999999261f};
    Floats rests[kCount], shifted[kCount], series[kCount];
    const auto for_each_vector = [](auto step) FORERUN_LAMBDA {
      FORERUN_UNROLL
      for (int i = 0; i < kCount; ++i) step(i);
    };
    for_each_vector(
        [&](int i) { rests[i] = maximum(floor_, sub(load(scores + i * kLanes), peak_)); });
    for_each_vector([&](int i) { shifted[i] = mul_add(rests[i], rate_, splat(kShift)); });
    for_each_vector(
        [&](int i) { rests[i] = mul_add(rests[i], rate_, sub(splat(kShift), shifted[i])); });
    for_each_vector([&](int i) { series[i] = splat(kSeries[0] * kLift); });
    FORERUN_UNROLL
    for (int term = 1; term < 5; ++term) {
      for_each_vector(
          [&](int i) { series[i] = mul_add(series[i], rests[i], splat(kSeries[term] * kLift)); });
    }
    for_each_vector(
        [&](int i) { series[i] = mul(series[i], as_floats(as_ints(shifted[i]) << 23)); });
    for_each_vector([&](int i) {
      Floats scaled = mul(series[i], load(value_scales + i * kLanes));
      store(scaled, scores + i * kLanes);
      total_ = add(total_, series[i]);
      sum_ = add(sum_, scaled);
      largest_ = maximum(largest_, scaled);
    });
  }

  Floats peak_, rate_, floor_;
  Floats total_ = {}, sum_ = {}, largest_ = {};
};

// Writes `pages` chunks of weights by slot, `stride` chunks apart.
FORERUN_INLINE void round_weights(const Query& query, int from, const float* scaled, int count,
                                  float scale, Chunk* weights, int pages, size_t stride) {
  Floats inverse = splat(1 / scale), shift = splat(kRoundingShift);
  for (int page = 0; page < count / kPageSlots; ++page) {
    const auto rounded = [&](int at) FORERUN_LAMBDA {
      return as_ints(mul_add(load(scaled + page * kPageSlots + at), inverse, shift));
    };
    store(as_floats((rounded(0) & 0xffff) + (rounded(kLanes) << 16)),
          reinterpret_cast<float*>(weights + page * stride));
  }
  for (int page = count / kPageSlots; page < pages; ++page) weights[page * stride] = {};
  const auto weight = [&](int at) -> int16_t& {
    return weights[at / kPageSlots * stride].numbers[at % kLanes * 2 + at % kPageSlots / kLanes];
  };
  // Move the branch's weights to their slots, last first, since a slot never precedes its position.
  for (int step = query.branch_length - 1; step >= larger(from - query.linear_end, 0); --step) {
    const int16_t moved = weight(query.linear_end + step - from);
    weight(query.linear_end + step - from) = 0;
    weight(query.branch[step] - from) = moved;
  }
}

}  // namespace
}  // namespace forerun
