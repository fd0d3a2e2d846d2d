// Integer products of some queries, or their weights, with the keys or values of some KV pages.
#pragma once

#include "matmul.h"

namespace forerun {
namespace {

static_assert(kPageSlots == kGroup);

// The left side of a product has one of these for each row, and then the rows' next ones.
struct alignas(kLineBytes) Chunk {
  int16_t numbers[kGroup];
};
constexpr int kChunkSteps = kGroup / 2;

// Attention reads the keys of a block's pages, and then their values. While it works on either,
// this asks for those that come next, at an even pace.
class Lookahead {
 public:
  // The pieces to ask for lie at `offset` in the pages of the slots from `first` to `end`. The
  // work at hand goes `sweeps` times through a chunk of each of its own `pages`.
  Lookahead(const HeadCache& cache, int first, int end, size_t offset, size_t bytes, int pages,
            int sweeps)
      : pace_(bytes / kStreams * kFraction / (sweeps * kChunkSteps / kStreams * kPerStep)) {
    pages = smaller(pages, kBlockPages);
    const int later = larger(smaller(ceil_div(end - first, kPageSlots), pages), 1);
    const uint8_t* pieces[kBlockPages];
    for (int page = 0; page < pages; ++page) {
      pieces[page] = key_piece(cache, first + smaller(page, later - 1) * kPageSlots) + offset;
    }
    for (int quarter = 0, run = 0; quarter < kStreams; ++quarter) {
      for (int page = 0; page < pages; ++page) {
        runs_[run++] = pieces[page] + quarter * (bytes / kStreams);
      }
    }
    last_page_ = pages - 1;
  }

  struct Cursor {
    const uint8_t* const* runs;
    size_t offset, pace;

    FORERUN_INLINE void step(int number) {
      FORERUN_UNROLL
      for (int i = number * kPerStep; i < (number + 1) * kPerStep; ++i) {
        fetch<2>(runs[i % kStreams], offset / kFraction);
        if (i % kStreams == kStreams - 1) offset += pace;
      }
    }
  };

  FORERUN_INLINE Cursor at(int page, int sweep) const {
    return {runs_ + smaller(page, last_page_) * kStreams,
            pace_ * sweep * (kChunkSteps / kStreams * kPerStep), pace_};
  }

 private:
  // On Zen 3, at 4,000 tokens, one row's attention took 0.88 of the time with four that it took
  // with one.
  static constexpr int kStreams = 4;
  static constexpr int kPerStep = 2;  // the lines that a step reads
  static constexpr int kBlockPages = kBlockPositions / kPageSlots;
  static constexpr size_t kFraction = 256;  // of a byte: the unit of offsets

  const size_t pace_;
  const uint8_t* runs_[kBlockPages * kStreams];  // each piece's first quarter, each one's second...
  int last_page_;
};

// Scores are queries times one page's keys, a chunk of dimensions at a time.
template <class Number>
struct KeyProduct {
  const Number* piece;
  int page, chunks;
  Floats scales[kSides];  // of the slots

  FORERUN_INLINE const Number* right(int chunk) const {
    return piece + chunk * kGroup * kPageSlots;
  }
  FORERUN_INLINE size_t right_stride() const { return kKeyStride; }
  FORERUN_INLINE Lookahead::Cursor cursor(const Lookahead& ahead, int sweep, int chunk) const {
    return ahead.at(page, sweep * chunks + chunk);
  }
  FORERUN_INLINE Floats scale(int, int side) const { return scales[side]; }
};

// A strip of the results is weights times 32 dimensions of the values, a page at a time.
template <class Number>
struct ValueProduct {
  const HeadCache& cache;
  int first_slot, chunks, strip, strips;
  const float* scales;  // of the rows

  FORERUN_INLINE const Number* right(int chunk) const {
    return value_at<Number>(
               cache, size_t(first_slot) / kPageSlots * kPageSlots + size_t(chunk) * kPageSlots) +
           strip * 2 * kGroup;
  }
  FORERUN_INLINE size_t right_stride() const { return strips * 2 * kGroup; }
  FORERUN_INLINE Lookahead::Cursor cursor(const Lookahead& ahead, int sweep, int chunk) const {
    return ahead.at(chunk, sweep * strips + strip);
  }
  FORERUN_INLINE Floats scale(int row, int) const { return splat(scales[row]); }
};

template <class Number>
FORERUN_INLINE Ints load_pairs(const Number* from) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(from);
  return arranged(sizeof(Number) == 1 ? load_byte_pairs(bytes) : load_ints(bytes));
}

// out[row][0..32) = scale * the sum over k of left[row][k] * right[k][0..32)
struct ProductJob {
  const Chunk* left;
  int rows;
  float* out;
  size_t out_stride;
  const Lookahead& lookahead;
};

template <int kRows, class Product>
FORERUN_KERNEL void product_tile(const ProductJob& job, const Product& product, int first_row,
                                 int tile) {
  constexpr int kCount = sides_at_once(kRows);
  const size_t stride = product.right_stride(), out_stride = job.out_stride;
  FORERUN_VECTORISE
  for (int first_side = 0; first_side < kSides; first_side += kCount) {
    Ints sums[kRows][kCount] = {};
    const Chunk* left = job.left + first_row;
    int chunk = 0;
    do {
      Lookahead::Cursor cursor = product.cursor(job.lookahead, tile, chunk);
      const auto* right = product.right(chunk) + first_side * 2 * kLanes;
      FORERUN_UNROLL
      for (int step = 0; step < kChunkSteps; ++step, right += stride) {
        if (kCount == kSides || first_side == 0) cursor.step(step);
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
      left += job.rows;
    } while (++chunk < product.chunks);
    float* out = job.out + first_row * out_stride + first_side * kLanes;
    Product own = product;  // no store can change a copy
    FORERUN_UNROLL
    for (int i = 0; i < kRows * kCount; ++i) {
      const int row = i / kCount, side = i % kCount;
      store(mul(to_floats(sums[row][side]), own.scale(first_row + row, first_side + side)),
            out + row * out_stride + side * kLanes);
    }
  }
}

template <int kRows = kAttentionRows, class Product>
FORERUN_INLINE void product_rows(int rows, const ProductJob& job, const Product& product,
                                 int first_row, int tile) {
  if (rows == kRows) return product_tile<kRows>(job, product, first_row, tile);
  if constexpr (kRows > 1) product_rows<kRows - 1>(rows, job, product, first_row, tile);
}

template <class Product>
FORERUN_INLINE void multiply_piece(const ProductJob& job, const Product& product) {
  const int height = tile_height(job.rows, kAttentionRows);
  for (int row = 0, tile = 0; row < job.rows; row += height) {
    product_rows(smaller(height, job.rows - row), job, product, row, tile++);
  }
}

}  // namespace
}  // namespace forerun
