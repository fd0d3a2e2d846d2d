// Attention over paged KV, written over the primitives of whichever simd/ header was included
// first.
//
// Scores and weighted values are exact integer sums. The softmax between them runs in order of
// position, in attention blocks that begin at fixed positions. So the slot that holds a position,
// the other queries in a tile and the number of threads do not affect the result.
#pragma once

#include "elementwise.h"
#include "kv_store.h"
#include "softmax.h"

namespace forerun {
namespace {

// The range of KV slots that some queries read for the positions from `start` to `end`.
struct SlotRange {
  SlotRange(const Query* queries, int count, int start, int end) {
    for (int i = 0; i < count; ++i) {
      const Query query = clipped(queries[i], end);
      const int length = query.branch_length;
      slots = larger(slots, length ? query.branch[length - 1] + 1 : query.linear_end);
      oldest = smaller(oldest, larger(query.first / kPageSlots * kPageSlots, start));
    }
  }

  int oldest = INT32_MAX;  // the first slot, rounded down to a page
  int slots = 0;
};

// Runs some queries over one attention block after another. The queries are split into tiles, so
// that a tile's scores and weights stay in L1.
template <class Number>
class BlockAttention {
 public:
  BlockAttention(const HeadCache& cache, const Query* queries, int count, float* scratch)
      : cache_(cache),
        queries_(queries),
        count_(count),
        chunks_(padded(cache.head_dim) / kGroup),
        height_(tile_height(count, kMaxAttentionRows)),
        rounded_(reinterpret_cast<Chunk*>(scratch)),
        prefetcher_(cache) {
    for (int i = 0; i < count; ++i) {
      HeadVector head(queries[i].values, cache.head_dim);
      if (cache.quantised) head.apply_hadamard();
      query_scales_[i] = HeadVector::scale_for(head.l2_norm(), kMaxKeyNorm);
      for (int chunk = 0; chunk < chunks_; ++chunk) {
        head.round(query_scales_[i], chunk * kGroup, rounded_[chunk * count + i].numbers);
      }
    }
  }

  // Attends to the block at `start`. `all` is the queries' range in this block and the later ones.
  void attend(int start, const SlotRange& all, float* partials) {
    end_ = start + kAttentionBlockSize;
    const SlotRange range(queries_, count_, start, end_);
    from_ = range.oldest;
    const int pages = pages_up_to(range.slots);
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
      const int slots = SlotRange(queries_ + first, rows, start, end_).slots;
      // The first tile prefetches just ahead of itself, and the others share the next block. On
      // Zen 5, a whole block ahead, or the next KV head, took one row up to 1.15 times as long.
      if (first == 0) {
        prefetcher_.clear(sweeps);
        prefetcher_.add_keys(from_, slots);
        prefetcher_.add_values(from_, slots);
        prefetcher_.add_keys(next, smaller(all.slots, next + kAttentionBlockSize / 2));
        prefetcher_.skip(2);
      } else if (first == height_) {
        prefetcher_.clear(sweeps * (ceil_div(count_, height_) - 1));
        prefetcher_.add_keys(next, all.slots);
        prefetcher_.add_values(next, all.slots);
      }
      attend_tile(first, rows, pages_up_to(slots),
                  partials + first * partial_floats(cache_.head_dim));
    }
  }

 private:
  int pages_up_to(int slots) const { return ceil_div(larger(slots - from_, 0), kPageSlots); }

  void attend_tile(int first, int rows, int pages, float* partials) {
    const size_t partial = partial_floats(cache_.head_dim);
    float weight_scales[kMaxAttentionRows];
    product<Number, true>(rows,
                          {rounded_ + first, count_, keys_, pages, chunks_, key_scales_, scores_,
                           stride_, scaled_pages_, value_scales_},
                          prefetcher_);
    scaled_pages_ = larger(scaled_pages_, pages);
    softmax(first, rows, pages, weight_scales, partials + chunks_ * kGroup);
    if (pages) {
      return product<Number, false>(
          rows, {weights_, rows, values_, pages, chunks_, weight_scales, partials, partial},
          prefetcher_);
    }
    for (int i = 0; i < rows; ++i)
      std::memset(partials + i * partial, 0, chunks_ * kGroup * sizeof(float));
  }

  // Writes each query's highest score and sum of weights to the tail of its partial result. A
  // query's steps depend on each other, so each step is taken for all queries before the next.
  FORERUN_KERNEL void softmax(int first, int rows, int pages, float* weight_scales, float* tails) {
    int lengths[kMaxAttentionRows];
    float peaks[kMaxAttentionRows];
    Query queries[kMaxAttentionRows];
    for (int i = 0; i < rows; ++i) {
      queries[i] = clipped(queries_[first + i], end_);
      lengths[i] = by_position(queries[i], from_, scores_ + i * stride_);
      peaks[i] = peak_of(scores_ + i * stride_, lengths[i]);
    }
    for (int i = 0; i < rows; ++i, tails += partial_floats(cache_.head_dim)) {
      float own_scales[kAttentionBlockSize];
      if (queries[i].branch_length) {
        std::memcpy(own_scales, value_scales_, lengths[i] * sizeof(float));
        for_each_branch_token(queries[i], from_, [&](int position, int slot) {
          own_scales[position] = value_scales_[slot];
        });
      }
      const float query_scale = query_scales_[first + i];
      SoftmaxWeigher weigher(peaks[i], query_scale);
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

  // A tree's last slot lies at most kMaxRows beyond the attention block.
  static constexpr int kMaxPages = kAttentionBlockPages + kMaxRows / kPageSlots + 1;

  const HeadCache& cache_;
  const Query* const queries_;
  const int count_, chunks_, height_;
  Chunk* const rounded_;  // the queries, rounded to 16 bits
  float query_scales_[kMaxQueries];
  KvPrefetcher prefetcher_;

  // The members below describe the current attention block, whose slots are counted from `from_`.
  int from_, end_, scaled_pages_;
  size_t stride_;
  const uint8_t *keys_[kMaxPages], *values_[kMaxPages];
  Chunk* weights_;
  float *key_scales_, *value_scales_, *scores_;
};

template <class Number>
void attend_blocks(const HeadCache& cache, const Query* queries, int count, int first_block,
                   int blocks, float* partials, float* scratch) {
  const int first = first_block * kAttentionBlockSize, end = first + blocks * kAttentionBlockSize;
  const SlotRange all(queries, count, first, end);
  BlockAttention<Number> attention(cache, queries, count, scratch);
  for (int start = first; start < end; start += kAttentionBlockSize) {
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
  // Each block's share of the result overwrites its highest score.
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
