// Attention over paged KV, written over the primitives of whichever simd/ header came first.
//
// A score sums over dimensions in order, and everything after it runs in order of position. So the
// slot that holds a position, and the other queries in a tile, leave no trace in the result.
#pragma once

#include "elementwise.h"
#include "matmul.h"

namespace forerun {
namespace {

static_assert(kPageSlots == kGroup && kGroup == 2 * kLanes);

void store_slot(const HeadCache& cache, int slot, const float* key, const float* value) {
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

// Attention reads each page's keys, and then each page's values. While it works on one such piece,
// this asks for a share of each of the next few, at an even pace.
class Lookahead {
 public:
  Lookahead(const HeadCache& cache, int oldest, int slots, int steps_per_piece)
      : cache_(cache),
        first_page_(oldest / kPageSlots),
        pages_(ceil_div(slots, kPageSlots) - first_page_),
        share_bytes_(padded(cache.head_dim) * kLineBytes / kStreams),
        pace_(share_bytes_ * kFraction / steps_per_piece) {}

  // Call this before working on each piece.
  FORERUN_INLINE void next_piece() {
    ++piece_;
    offset_ = 0;
    for (int stream = 0; stream < kStreams; ++stream) {
      const int piece = smaller(piece_ + kStreams - stream, 2 * pages_ - 1);
      const bool values = piece >= pages_;
      const int slot = (first_page_ + piece - values * pages_) * kPageSlots;
      const uint16_t* start = values ? values_at(cache_, slot) : keys_at(cache_, slot);
      streams_[stream] = reinterpret_cast<const uint8_t*>(start) + stream * share_bytes_;
    }
  }

  FORERUN_INLINE void fetch_at(unsigned step) const {
    fetch(streams_[step % kStreams], (offset_ + step * pace_) / kFraction);
  }
  FORERUN_INLINE void advance(int steps) { offset_ += steps * pace_; }

 private:
  // On Zen 3, at 4,000 tokens, one row's attention took 0.88 of the time with four that it took
  // with one.
  static constexpr int kStreams = 4;
  static constexpr size_t kFraction = 256;  // of a byte: the unit of offsets

  const HeadCache& cache_;
  const int first_page_, pages_;
  const size_t share_bytes_, pace_;
  int piece_ = -1;
  size_t offset_ = 0;
  const uint8_t* streams_[kStreams] = {};
};

// out[row][0..32) (+)= the sum over k of left[row][k] * right[k][0..32). Scores and weighted values
// both have this shape.
struct Product {
  const float* left;
  size_t left_stride;
  const uint16_t* right;
  size_t right_stride;
  int depth;
  float* out;
  size_t out_stride;
  bool accumulate;
  Lookahead* lookahead;
};

template <int kRows, int kVectors>
FORERUN_INLINE void product_columns(const Product& job, int column) {
  Floats sums[kRows][kVectors];
  FORERUN_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    const float* out = job.out + i / kVectors * job.out_stride + column + i % kVectors * kLanes;
    sums[i / kVectors][i % kVectors] = job.accumulate ? load(out) : splat(0);
  }
#pragma GCC unroll 4
  for (int k = 0; k < job.depth; ++k) {
    job.lookahead->fetch_at(k);
    Floats right[kVectors];
    FORERUN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      right[v] = load_halves(job.right + k * job.right_stride + column + v * kLanes);
    }
    FORERUN_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Floats left = splat(job.left[row * job.left_stride + k]);
      FORERUN_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[row][v] = mul_add(left, right[v], sums[row][v]);
    }
  }
  job.lookahead->advance(job.depth);
  FORERUN_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    store(sums[i / kVectors][i % kVectors],
          job.out + i / kVectors * job.out_stride + column + i % kVectors * kLanes);
  }
}

template <int kRows = kAttentionRows>
FORERUN_INLINE void product_tile(int rows, const Product& job) {
  if (rows != kRows) {
    if constexpr (kRows > 1) product_tile<kRows - 1>(rows, job);
  } else if constexpr (kRows <= kWideAttentionRows) {
    product_columns<kRows, 2>(job, 0);
  } else {
    for (int column = 0; column < kGroup; column += kLanes) product_columns<kRows, 1>(job, column);
  }
}

// How often a product of so many rows runs through its depth.
int sweeps(int rows) {
  const int height = tile_height(rows, kAttentionRows);
  return ceil_div(rows, height) * (height <= kWideAttentionRows ? 1 : 2);
}

void product(int rows, Product job) {
  const int height = tile_height(rows, kAttentionRows);
  for (;; job.left += height * job.left_stride, job.out += height * job.out_stride) {
    product_tile(smaller(height, rows), job);
    if ((rows -= height) <= 0) return;
  }
}

// Turns scores by slot into unnormalised weights by position, and returns their sum. Positions from
// `from`, the start of a page, to the query's first get a weight of zero, which changes no sum.
float softmax(const Query& query, int from, float* __restrict scores) {
  for (int i = 0; i < query.branch_length; ++i) scores[query.in_line + i] = scores[query.branch[i]];
  const int length = query.in_line + query.branch_length;
  const int rounded = ceil_div(length, kLanes) * kLanes;
  for (int i = length; i < rounded; ++i) scores[i] = -__builtin_inff();
  for (int i = from; i < query.first; ++i) scores[i] = -__builtin_inff();
  if (const uint8_t* __restrict unseen = query.unseen) {
    for (int i = from; i < length; ++i) scores[i] = unseen[i] ? -__builtin_inff() : scores[i];
  }

  // Floats order as these integers do, and compilers vectorise only the integer maximum.
  const auto ordered = [](int32_t bits) { return bits ^ (bits >> 31 & 0x7fffffff); };
  int32_t highest = ordered(bits_as<int32_t>(query.sink));
  for (int i = from; i < rounded; ++i)
    highest = larger(highest, ordered(bits_as<int32_t>(scores[i])));
  const float peak = bits_as<float>(ordered(highest));

  for (int i = from; i < rounded; ++i) scores[i] = exponential(scores[i] - peak);
  Floats sums = splat(0);
  for (int i = from; i < rounded; i += kLanes) sums = add(sums, load(scores + i));
  return sum_lanes(sums) + exponential(query.sink - peak);
}

void attend(const HeadCache& cache, const Query* queries, int count, float* scratch) {
  int slots = 0, shared = INT32_MAX, oldest = INT32_MAX;
  for (int i = 0; i < count; ++i) {
    const Query& query = queries[i];
    const int length = query.branch_length;
    slots = larger(slots, length ? query.branch[length - 1] + 1 : query.in_line);
    shared = smaller(shared, query.in_line);
    oldest = smaller(oldest, query.first / kPageSlots * kPageSlots);
  }
  const size_t width = padded(cache.head_dim);
  const size_t stride = padded(slots) + kLanes;  // an odd number of lines spreads rows over L1
  float* gathered = scratch;
  float* sums = gathered + count * width;
  float* scores = sums + count * width;
  for (int i = 0; i < count; ++i) {
    std::memcpy(gathered + i * width, queries[i].values, cache.head_dim * sizeof(float));
  }
  std::memset(sums, 0, count * width * sizeof(float));

  Lookahead lookahead(cache, oldest, slots, sweeps(count) * width);
  for (int slot = oldest; slot < slots; slot += kPageSlots) {
    lookahead.next_piece();
    product(count, {gathered, width, keys_at(cache, slot), kPageSlots, cache.head_dim,
                    scores + slot, stride, false, &lookahead});
  }
  float totals[kMaxQueries];
  for (int i = 0; i < count; ++i) totals[i] = softmax(queries[i], oldest, scores + i * stride);

  // Adds `length` positions that lie side by side in one page to `rows` queries.
  const auto add_values = [&](int query, int rows, int position, int slot, int length) {
    const uint16_t* values = values_at(cache, slot);
    lookahead.next_piece();
    for (size_t column = 0; column < width; column += kGroup) {
      product(rows, {scores + query * stride + position, stride, values + column, width, length,
                     sums + query * width + column, width, true, &lookahead});
    }
  };
  const auto add_in_line = [&](int query, int rows, int from, int to) {
    for (int length; from < to; from += length) {
      length = smaller(to - from, kPageSlots - from % kPageSlots);
      add_values(query, rows, from, from, length);
    }
  };
  add_in_line(0, count, oldest, shared);
  for (int i = 0; i < count; ++i) {
    const Query& query = queries[i];
    add_in_line(i, 1, larger(shared, oldest), query.in_line);
    for (int step = larger(oldest - query.in_line, 0); step < query.branch_length; ++step) {
      add_values(i, 1, query.in_line + step, query.branch[step], 1);
    }
    const float inverse = 1 / totals[i];
    for (int d = 0; d < cache.head_dim; ++d) query.out[d] = sums[i * width + d] * inverse;
  }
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
