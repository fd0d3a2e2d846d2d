// Attention's two integer products: queries times keys, and softmax weights times values.
#pragma once

#include "kv_prefetcher.h"
#include "matmul.h"

namespace forerun {
namespace {

static_assert(kPageSlots == kGroup && kMaxAttentionRows <= kMaxTileQueries);

// 32 numbers of one row of a product's left side, which is stored as [chunk][row].
struct alignas(kLineBytes) Chunk {
  int16_t numbers[kGroup];
};

// out[row][32 * strip + i] = scale * the sum over k of left[row][k] * right[k][32 * strip + i]
//
// For scores, the strips are pages and the depth is dimensions, and each column has a scale. For
// weighted values it is the other way round, and each row has a scale.
struct Product {
  const Chunk* left;
  int left_stride;
  const uint8_t* const* pieces;  // by page
  int pages, dimension_chunks;
  float* scales;
  float* out;
  size_t out_stride;
  // The score product first decodes the key and value scales of the pages from this index on.
  int scaled_pages = 0;
  float* value_scales = nullptr;
};

template <class Number>
FORERUN_INLINE Ints load_pairs(const Number* from) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(from);
  return arranged(sizeof(Number) == 1 ? load_byte_pairs(bytes) : load_ints(bytes));
}

// The scale words of 16 slots' keys and values, as kv_layout.h describes them.
template <class Number>
FORERUN_INLINE Ints scale_words(const uint8_t* piece, int dimension_chunks, int side) {
  const uint8_t* lines = piece + side * kLineBytes;
  if (sizeof(Number) == 1) return load_ints(lines + dimension_chunks * kPatchNumbers);
  Ints words[2] = {};
  FORERUN_UNROLL
  for (int pair = 0; pair < kPatchSteps; ++pair) {
    Ints bits = load_ints(lines + pair * kPairStride * sizeof(Number)) & 0x00010001;
    words[pair % 2] = words[pair % 2] + (bits << pair);
  }
  return words[0] + words[1];
}

template <class Number>
FORERUN_KERNEL void read_scales(const Product& job, int page) {
  FORERUN_UNROLL
  for (int side = 0; side < kSides; ++side) {
    Ints words = scale_words<Number>(job.pieces[page], job.dimension_chunks, side);
    store(low_bf16(words), job.scales + page * kPageSlots + side * kLanes);
    store(high_bf16(words), job.value_scales + page * kPageSlots + side * kLanes);
  }
}

template <class Number, bool kScores, int kRows>
FORERUN_KERNEL void product_tile(const Product& __restrict job,
                                 KvPrefetcher& __restrict prefetcher) {
  constexpr int kCount = sides_at_once(kRows);
  const int strips = kScores ? job.pages : job.dimension_chunks;
  const int chunks = kScores ? job.dimension_chunks : job.pages;
  for (size_t column = 0; column < size_t(strips) * kGroup; column += kCount * kLanes) {
    const int strip = int(column / kGroup);
    if (kScores && column % kGroup == 0 && strip >= job.scaled_pages)
      read_scales<Number>(job, strip);
    Ints sums[kRows][kCount] = {};
    const Chunk* left = job.left;
    int chunk = 0;
    do {
      KvPrefetcher::Cursor cursor = prefetcher.next_sweep();
      const auto* right = reinterpret_cast<const Number*>(job.pieces[kScores ? strip : chunk]) +
                          (kScores ? chunk : strip) * kPatchNumbers + column % kGroup * 2;
      FORERUN_UNROLL
      for (int step = 0; step < kPatchSteps; ++step, right += kPairStride) {
        cursor.step(step);
        Ints pairs[kCount];
        FORERUN_UNROLL
        for (int side = 0; side < kCount; ++side)
          pairs[side] = load_pairs(right + side * 2 * kLanes);
        FORERUN_UNROLL
        for (int i = 0; i < kRows * kCount; ++i) {
          Ints& sum = sums[i / kCount][i % kCount];
          sum = add_pair_products(sum, pairs[i % kCount], left[i / kCount].numbers + 2 * step);
        }
      }
      left += job.left_stride;
    } while (++chunk < chunks);

    Floats scales[kCount];
    FORERUN_UNROLL
    for (int side = 0; side < kCount * kScores; ++side)
      scales[side] = load(job.scales + column + side * kLanes);
    float* out = job.out + column;
    FORERUN_UNROLL
    for (int row = 0; row < kRows; ++row, out += job.out_stride) {
      FORERUN_UNROLL
      for (int side = 0; side < kCount; ++side) {
        store(mul(to_floats(sums[row][side]), kScores ? scales[side] : splat(job.scales[row])),
              out + side * kLanes);
      }
    }
  }
}

template <class Number, bool kScores, int kRows = kMaxAttentionRows>
FORERUN_INLINE void product(int rows, const Product& job, KvPrefetcher& prefetcher) {
  if (rows == kRows) return product_tile<Number, kScores, kRows>(job, prefetcher);
  if constexpr (kRows > 1) product<Number, kScores, kRows - 1>(rows, job, prefetcher);
}

}  // namespace
}  // namespace forerun
