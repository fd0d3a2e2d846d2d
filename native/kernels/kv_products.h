// Products of some rows of floats with a piece of a KV page.
#pragma once

#include "matmul.h"

namespace forerun {
namespace {

static_assert(kPageSlots == kGroup && kGroup == 2 * kLanes);

// Attention reads the keys of a block's pages, and then their values. While it works on one such
// piece, this asks for a share of each of the next few, at an even pace.
class Lookahead {
 public:
  Lookahead(const HeadCache& cache, int oldest, int slots, int steps_per_piece)
      : cache_(cache),
        slots_(slots),
        share_bytes_(piece_bytes(cache.head_dim, cache.quantised) / kStreams),
        pace_(share_bytes_ * kFraction / steps_per_piece),
        block_start_(oldest),
        slot_(oldest) {
    for (const uint8_t*& stream : streams_) stream = key_piece(cache, oldest);
    for (int stream = 0; stream < kStreams; ++stream) next_piece();
  }

  // Call this before working on each piece.
  FORERUN_INLINE void next_piece() {
    offset_ = 0;
    for (int stream = kStreams - 1; stream > 0; --stream) {
      streams_[stream] = streams_[stream - 1] + share_bytes_;
    }
    streams_[0] = at_values_ ? value_piece(cache_, slot_) : key_piece(cache_, slot_);
    const int next = slot_ + kPageSlots;
    if (next < slots_ && next % kBlockPositions) {
      slot_ = next;
    } else if (!at_values_ || next < slots_) {
      slot_ = block_start_ = at_values_ ? next : block_start_;
      at_values_ = !at_values_;
    }
  }

  FORERUN_INLINE void fetch_at(unsigned step) const {
    fetch<1>(streams_[step % kStreams], (offset_ + step * pace_) / kFraction);
  }
  FORERUN_INLINE void advance(int steps) { offset_ += steps * pace_; }

 private:
  // On Zen 3, at 4,000 tokens, one row's attention took 0.88 of the time with four that it took
  // with one.
  static constexpr int kStreams = 4;
  static constexpr size_t kFraction = 256;  // of a byte: the unit of offsets

  const HeadCache& cache_;
  const int slots_;
  const size_t share_bytes_, pace_;
  int block_start_, slot_;  // the second is that of the next piece to ask for
  bool at_values_ = false;
  size_t offset_ = 0;
  const uint8_t* streams_[kStreams];
};

// The right side of a product, in each of the forms that a piece has.
struct Halves {
  const uint16_t* numbers;
  size_t stride;

  FORERUN_INLINE Floats at(int k, int column) const {
    return load_halves(numbers + k * stride + column);
  }
};

struct QuantisedKeys {
  const uint8_t* levels;
  const float* scales;

  FORERUN_INLINE Floats at(unsigned k, int column) const {
    return mul(load_int8(levels + k * kPageSlots + column),
               load(scales + k / kGroup * kPageSlots + column));
  }
};

struct QuantisedValues {
  const uint8_t* levels;
  size_t stride;
  const float* scales;

  FORERUN_INLINE Floats at(int k, int column) const {
    return mul(load_int8(levels + k * stride + column), splat(scales[k]));
  }
};

// out[row][0..32) (+)= the sum over k of left[row][k] * right[k][0..32). Scores and weighted values
// both have this shape.
struct Product {
  const float* left;
  size_t left_stride;
  int depth;
  float* out;
  size_t out_stride;
  bool accumulate;
  Lookahead* lookahead;
};

template <int kRows, int kVectors, class Right>
FORERUN_INLINE void product_columns(const Product& job, const Right& piece, int column) {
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
      right[v] = piece.at(k, column + v * kLanes);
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

template <int kRows = kAttentionRows, class Right>
FORERUN_INLINE void product_tile(int rows, const Product& job, const Right& piece) {
  if (rows != kRows) {
    if constexpr (kRows > 1) product_tile<kRows - 1>(rows, job, piece);
  } else if constexpr (kRows <= kWideAttentionRows) {
    product_columns<kRows, 2>(job, piece, 0);
  } else {
    for (int column = 0; column < kGroup; column += kLanes) {
      product_columns<kRows, 1>(job, piece, column);
    }
  }
}

// How often a product of so many rows runs through its depth.
int sweeps(int rows) {
  const int height = tile_height(rows, kAttentionRows);
  return ceil_div(rows, height) * (height <= kWideAttentionRows ? 1 : 2);
}

template <class Right>
__attribute__((noinline)) void product(int rows, Product job, const Right piece) {
  const int height = tile_height(rows, kAttentionRows);
  for (;; job.left += height * job.left_stride, job.out += height * job.out_stride) {
    product_tile(smaller(height, rows), job, piece);
    if ((rows -= height) <= 0) return;
  }
}

}  // namespace
}  // namespace forerun
