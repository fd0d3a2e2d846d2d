// Attention over paged KV, written over the primitives of whichever simd/ header came first.
//
// A score sums over dimensions in order, and everything after it runs in order of position, in
// blocks that begin at fixed positions. So the slot that holds a position, the other queries in a
// tile and the number of threads leave no trace in the result.
#pragma once

#include "elementwise.h"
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

// What some queries read of the positions from `start` to `end`.
struct Reach {
  Reach(const Query* queries, int count, int start, int end) {
    for (int i = 0; i < count; ++i) {
      const Query query = clipped(queries[i], end);
      const int length = query.branch_length;
      slots = larger(slots, length ? query.branch[length - 1] + 1 : query.in_line);
      shared = smaller(shared, query.in_line);
      oldest = smaller(oldest, larger(query.first / kPageSlots * kPageSlots, start));
    }
  }

  int oldest = INT32_MAX;  // the start of a page
  int shared = INT32_MAX;  // all have the positions before this one in line
  int slots = 0;
};

// e^x within 3e-7 (1 + |x|) of itself, for x <= 0. It has half of `exponential`'s steps, and no
// comparison: the power of two is kept 2^40 too small, so that it becomes zero at about e^-60.
FORERUN_INLINE float weight_of(float x) {
  constexpr float kLog2E = 1.44269504f, kLift = 0x1p40f, kShift = kRoundingShift + (127 - 40);
  constexpr float kSeries[] = {0.00132647272f, 0.00967151281f, 0.0555073374f,
                               0.240222421f,   0.693146978f,   1};
  const float clamped = x < -60.3f ? -60.3f : x;
  const float shifted = __builtin_fmaf(clamped, kLog2E, kShift);
  const float rest = __builtin_fmaf(clamped, kLog2E, kShift - shifted);
  float series = kSeries[0] * kLift;
  FORERUN_UNROLL
  for (int i = 1; i < 6; ++i) series = __builtin_fmaf(series, rest, kSeries[i] * kLift);
  return series * bits_as<float>(bits_as<uint32_t>(shifted) << 23);
}

// Puts scores by slot in order of position, both counted from `from`, and returns how many there
// are, in whole vectors. Those that the query does not see become kNever, which changes no sum.
FORERUN_INLINE int by_position(const Query& query, int from, float* __restrict scores) {
  for (int step = larger(from - query.in_line, 0); step < query.branch_length; ++step) {
    scores[query.in_line + step - from] = scores[query.branch[step] - from];
  }
  const int length = larger(query.in_line + query.branch_length - from, 0);
  const int rounded = ceil_div(length, kLanes) * kLanes;
  for (int i = length; i < rounded; ++i) scores[i] = kNever;
  for (int i = 0; i < smaller(query.first - from, length); ++i) scores[i] = kNever;
  if (const uint8_t* __restrict unseen = query.unseen) {
    for (int i = 0; i < length; ++i) scores[i] = unseen[from + i] ? kNever : scores[i];
  }
  return rounded;
}

FORERUN_INLINE float peak_of(const float* scores, int count) {
  // Floats order as these integers do, and compilers vectorise only the integer maximum.
  const auto ordered = [](int32_t bits) { return bits ^ (bits >> 31 & 0x7fffffff); };
  int32_t highest = ordered(bits_as<int32_t>(kNever));
  for (int i = 0; i < count; ++i) highest = larger(highest, ordered(bits_as<int32_t>(scores[i])));
  return bits_as<float>(ordered(highest));
}

// Turns scores into unnormalised weights, and writes each query's peak and total. A query's steps
// wait for each other, so each step is taken for all queries before the next.
void softmax(const Query* queries, int count, int from, int end, float* scores, size_t stride,
             float* tails, size_t tail_stride) {
  int lengths[kMaxQueries];
  for (int i = 0; i < count; ++i) {
    lengths[i] = by_position(clipped(queries[i], end), from, scores + i * stride);
    tails[i * tail_stride] = peak_of(scores + i * stride, lengths[i]);
  }
  for (int i = 0; i < count; ++i) {
    const float peak = tails[i * tail_stride], shift = peak == kNever ? 0 : peak;
    float* __restrict own = scores + i * stride;
    for (int at = 0, length = lengths[i]; at < length; ++at) own[at] = weight_of(own[at] - shift);
  }
  for (int i = 0; i < count; ++i) {
    Floats sums = splat(0);
    for (int at = 0; at < lengths[i]; at += kLanes)
      sums = add(sums, load(scores + i * stride + at));
    tails[i * tail_stride + 1] = sum_lanes(sums);
  }
}

// `gathered` has the queries' values, side by side.
void attend_block(const HeadCache& cache, const Query* queries, int count, int start,
                  const float* gathered, float* scores, float* partials, Lookahead& lookahead) {
  const int end = start + kBlockPositions;
  const Reach reach(queries, count, start, end);
  const int from = reach.oldest, shared = reach.shared, slots = reach.slots;
  const size_t width = padded(cache.head_dim), partial = partial_floats(cache.head_dim);
  // An odd number of lines spreads rows over L1.
  const size_t stride = padded(larger(slots - from, 0)) + kLanes;

  for (int slot = from; slot < slots; slot += kPageSlots) {
    lookahead.next_piece();
    const Product job = {gathered, width, cache.head_dim, scores + slot - from,
                         stride,   false, &lookahead};
    if (cache.quantised) {
      uint8_t* piece = key_piece(cache, slot);
      product(count, job, QuantisedKeys{piece, scales_at(cache, piece, 0)});
    } else {
      product(count, job, Halves{keys_at(cache, slot), kPageSlots});
    }
  }
  std::memset(partials, 0, count * partial * sizeof(float));
  softmax(queries, count, from, end, scores, stride, partials + width, partial);

  // Adds `length` positions that lie side by side in one page to `rows` queries.
  const auto add_values = [&](int query, int rows, int position, int slot, int length) {
    for (size_t column = 0; column < width; column += kGroup) {
      const Product job = {scores + query * stride + (position - from),
                           stride,
                           length,
                           partials + query * partial + column,
                           partial,
                           true,
                           &lookahead};
      if (cache.quantised) {
        const float* scales = scales_at(cache, value_piece(cache, slot), slot) + column;
        product(rows, job,
                QuantisedValues{values_at<uint8_t>(cache, slot) + column, width, scales});
      } else {
        product(rows, job, Halves{values_at(cache, slot) + column, width});
      }
    }
  };
  const auto add_in_line = [&](int query, int rows, int first, int last) {
    for (int length; first < last; first += length) {
      length = smaller(last - first, kPageSlots - first % kPageSlots);
      lookahead.next_piece();
      add_values(query, rows, first, first, length);
    }
  };
  add_in_line(0, count, from, shared);
  for (int i = 0; i < count; ++i) {
    const Query query = clipped(queries[i], end);
    add_in_line(i, 1, larger(shared, from), query.in_line);
    for (int step = larger(from - query.in_line, 0); step < query.branch_length; ++step) {
      add_values(i, 1, query.in_line + step, query.branch[step], 1);
    }
  }
}

void attend(const HeadCache& cache, const Query* queries, int count, int first_block, int blocks,
            float* partials, float* scratch) {
  const size_t width = padded(cache.head_dim);
  for (int i = 0; i < count; ++i) {
    std::memcpy(scratch + i * width, queries[i].values, cache.head_dim * sizeof(float));
  }
  const int start = first_block * kBlockPositions;
  const Reach all(queries, count, start, start + blocks * kBlockPositions);
  Lookahead lookahead(cache, all.oldest, all.slots, sweeps(count) * width);
  for (int block = 0; block < blocks; ++block) {
    attend_block(cache, queries, count, start + block * kBlockPositions, scratch,
                 scratch + count * width, partials + block * count * partial_floats(cache.head_dim),
                 lookahead);
  }
}

void merge(const Query& query, int head_dim, const float* partials, int blocks, size_t stride) {
  const float* tails = partials + padded(head_dim);
  float peak = query.sink;
  for (int i = 0; i < blocks; ++i) peak = tails[i * stride] > peak ? tails[i * stride] : peak;
  float* __restrict out = query.out;
  for (int d = 0; d < head_dim; ++d) out[d] = 0;
  float total = exponential(query.sink - peak);
  for (int i = 0; i < blocks; ++i) {
    const float* __restrict sums = partials + i * stride;
    const float share = exponential(tails[i * stride] - peak);
    total += share * tails[i * stride + 1];
    for (int d = 0; d < head_dim; ++d) out[d] += share * sums[d];
  }
  const float inverse = 1 / total;
  for (int d = 0; d < head_dim; ++d) out[d] *= inverse;
}

float index_score(const float* queries, int count, int size, const uint16_t* key) {
  float total = 0;
  for (const float* query = queries; query < queries + count * size; query += size) {
    Floats sums = splat(0);
    for (int i = 0; i < size; i += kLanes)
      sums = mul_add(load(query + i), load_halves(key + i), sums);
    const float sum = sum_lanes(sums);
    total += sum > 0 ? sum : 0;  // never NaN, which could not be ranked
  }
  return total;
}

}  // namespace
}  // namespace forerun
