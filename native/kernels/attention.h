// Attention over paged KV, written over the primitives of whichever simd/ header came first.
//
// Scores and weighted values are exact integer sums. The softmax between them runs in order of
// position, in blocks that begin at fixed positions. So the slot that holds a position, the other
// queries in a tile and the number of threads leave no trace in the result.
#pragma once

#include "elementwise.h"
#include "kv_store.h"
#include "softmax.h"

namespace forerun {
namespace {

// What some queries read of the positions from `start` to `end`.
struct Reach {
  Reach(const Query* queries, int count, int start, int end) {
    for (int i = 0; i < count; ++i) {
      const Query query = clipped(queries[i], end);
      const int length = query.branch_length;
      slots = larger(slots, length ? query.branch[length - 1] + 1 : query.in_line);
      oldest = smaller(oldest, larger(query.first / kPageSlots * kPageSlots, start));
    }
  }

  int oldest = INT32_MAX;  // the start of a page
  int slots = 0;
};

// Some queries' attention to one block after another. They take a block in tiles, so that a tile's
// scores and weights stay in the first cache.
template <class Number>
class BlockAttention {
 public:
  BlockAttention(const HeadCache& cache, const Query* queries, int count, float* scratch)
      : cache_(cache),
        queries_(queries),
        count_(count),
        chunks_(padded(cache.head_dim) / kGroup),
        height_(tile_height(count, kAttentionRows)),
        rounded_(reinterpret_cast<Chunk*>(scratch)),
        lookahead_(cache) {
    for (int i = 0; i < count; ++i) {
      Head head(queries[i].values, cache.head_dim);
      if (cache.quantised) head.spread();
      query_scales_[i] = Head::scale_for(head.length(), kKeyLength);
      for (int chunk = 0; chunk < chunks_; ++chunk) {
        head.round(query_scales_[i], chunk * kGroup, rounded_[chunk * count + i].numbers);
      }
    }
  }

  // `all` is their reach in this block and those that follow.
  void attend(int start, const Reach& all, float* partials) {
    end_ = start + kBlockPositions;
    const Reach reach(queries_, count_, start, end_);
    from_ = reach.oldest;
    const int pages = pages_up_to(reach.slots);
    stride_ = pages * kPageSlots + kLanes;  // an odd number of lines spreads rows over L1
    weights_ = rounded_ + chunks_ * count_;
    key_scales_ = reinterpret_cast<float*>(weights_ + pages * height_);
    value_scales_ = key_scales_ + stride_;
    scores_ = value_scales_ + stride_;
    scaled_pages_ = 0;
    for (int page = 0; page < pages; ++page) {
      keys_[page] = key_piece(cache_, from_ + page * kPageSlots);
      values_[page] = keys_[page] + values_offset(cache_);
    }
    const int next = larger(end_, all.oldest), sweeps = kSides / sides_at_once(height_);
    for (int first = 0; first < count_; first += height_) {
      const int rows = smaller(height_, count_ - first);
      const int slots = Reach(queries_ + first, rows, start, end_).slots;
      // The first tile fetches just ahead of itself, and the others share the next block.
      if (first == 0) {
        lookahead_.clear(sweeps);
        lookahead_.add_keys(from_, slots);
        lookahead_.add_values(from_, slots);
        lookahead_.add_keys(next, smaller(all.slots, next + kBlockPositions / 2));
        lookahead_.skip(2);
      } else if (first == height_) {
        lookahead_.clear(sweeps * (ceil_div(count_, height_) - 1));
        lookahead_.add_keys(next, all.slots);
        lookahead_.add_values(next, all.slots);
      }
      attend_tile(first, rows, pages_up_to(slots),
                  partials + first * partial_floats(cache_.head_dim));
    }
  }

 private:
  int pages_up_to(int slots) const { return ceil_div(larger(slots - from_, 0), kPageSlots); }

  void attend_tile(int first, int rows, int pages, float* partials) {
    const size_t partial = partial_floats(cache_.head_dim);
    float weight_scales[kAttentionRows];
    product<Number, true>(rows,
                          {rounded_ + first, count_, keys_, pages, chunks_, key_scales_, scores_,
                           stride_, scaled_pages_, value_scales_},
                          lookahead_);
    scaled_pages_ = larger(scaled_pages_, pages);
    softmax(first, rows, pages, weight_scales, partials + chunks_ * kGroup);
    if (pages) {
      return product<Number, false>(
          rows, {weights_, rows, values_, pages, chunks_, weight_scales, partials, partial},
          lookahead_);
    }
    for (int i = 0; i < rows; ++i)
      std::memset(partials + i * partial, 0, chunks_ * kGroup * sizeof(float));
  }

  // Writes each query's peak and total to its tail. A query's steps wait for each other, so each
  // step is taken for all queries before the next.
  FORERUN_KERNEL void softmax(int first, int rows, int pages, float* weight_scales, float* tails) {
    int lengths[kAttentionRows];
    float peaks[kAttentionRows];
    Query queries[kAttentionRows];
    for (int i = 0; i < rows; ++i) {
      queries[i] = clipped(queries_[first + i], end_);
      lengths[i] = by_position(queries[i], from_, scores_ + i * stride_);
      peaks[i] = peak_of(scores_ + i * stride_, lengths[i]);
    }
    for (int i = 0; i < rows; ++i, tails += partial_floats(cache_.head_dim)) {
      float own_scales[kBlockPositions];
      if (queries[i].branch_length) {
        std::memcpy(own_scales, value_scales_, lengths[i] * sizeof(float));
        for_each_of_branch(queries[i], from_, [&](int position, int slot) {
          own_scales[position] = value_scales_[slot];
        });
      }
      const float query_scale = query_scales_[first + i];
      Weigher weigher(peaks[i], query_scale);
      weigher.weigh(scores_ + i * stride_, queries[i].branch_length ? own_scales : value_scales_,
                    lengths[i]);
      tails[0] = peaks[i] * query_scale;
      tails[1] = weigher.total();
      weight_scales[i] = weigher.scale();
    }
    for (int i = 0; i < rows; ++i) {
      round_weights(queries[i], from_, scores_ + i * stride_, lengths[i], weight_scales[i],
                    weights_ + i, pages, rows);
    }
  }

  // A tree's last slot lies so far beyond the block at most.
  static constexpr int kMostPages = kBlockPages + kMaxRows / kPageSlots + 1;

  const HeadCache& cache_;
  const Query* const queries_;
  const int count_, chunks_, height_;
  Chunk* const rounded_;  // the queries
  float query_scales_[kMaxQueries];
  Lookahead lookahead_;

  // Of the block at hand, whose slots are counted from `from_`.
  int from_, end_, scaled_pages_;
  size_t stride_;
  const uint8_t *keys_[kMostPages], *values_[kMostPages];
  Chunk* weights_;
  float *key_scales_, *value_scales_, *scores_;
};

template <class Number>
void attend_blocks(const HeadCache& cache, const Query* queries, int count, int first_block,
                   int blocks, float* partials, float* scratch) {
  const int first = first_block * kBlockPositions, end = first + blocks * kBlockPositions;
  const Reach all(queries, count, first, end);
  BlockAttention<Number> attention(cache, queries, count, scratch);
  for (int start = first; start < end; start += kBlockPositions) {
    attention.attend(start, all, partials);
    partials += count * partial_floats(cache.head_dim);
  }
}

void attend(const HeadCache& cache, const Query* queries, int count, int first_block, int blocks,
            float* partials, float* scratch) {
  (cache.quantised ? attend_blocks<int8_t> : attend_blocks<int16_t>)(cache, queries, count,
                                                                     first_block, blocks, partials,
                                                                     scratch);
}

void merge(const Query& query, int head_dim, float* partials, int blocks, size_t stride) {
  const int width = padded(head_dim);
  float* tails = partials + width;
  float peak = query.sink;
  for (int i = 0; i < blocks; ++i) peak = tails[i * stride] > peak ? tails[i * stride] : peak;
  float total = exponential(query.sink - peak);
  // Each block's share of the result takes the place of its peak.
  for (int first = 0; first < blocks; first += kLanes) {
    const int count = smaller(kLanes, blocks - first);
    float shares[kLanes] = {};
    for (int i = 0; i < count; ++i) shares[i] = tails[(first + i) * stride] - peak;
    FORERUN_VECTORISE
    for (float& share : shares) share = exponential(share);
    for (int i = 0; i < count; ++i) {
      tails[(first + i) * stride] = shares[i];
      total += shares[i] * tails[(first + i) * stride + 1];
    }
  }
  for (int column = 0; column < width; column += kGroup) {
    Floats low = splat(0), high = low;
    for (size_t at = 0; at < blocks * stride; at += stride) {
      low = mul_add(splat(tails[at]), load(partials + at + column), low);
      high = mul_add(splat(tails[at]), load(partials + at + column + kLanes), high);
    }
    float last[kGroup];
    float* out = column + kGroup <= head_dim ? query.out + column : last;
    store(mul(low, splat(1 / total)), out);
    store(mul(high, splat(1 / total)), out + kLanes);
    if (out == last) std::memcpy(query.out + column, last, (head_dim - column) * sizeof(float));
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
