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

// The scales of 16 slots' keys and values, as kv_layout.h has them.
template <class Number>
FORERUN_INLINE Ints scale_words(const HeadCache& cache, int slot) {
  if (sizeof(Number) == 1) return load_ints(scale_word_at(cache, slot));
  const auto* lines = reinterpret_cast<const uint8_t*>(key_at<Number>(cache, slot));
  Ints words[2] = {};
  FORERUN_UNROLL
  for (int pair = 0; pair < kChunkSteps; ++pair) {
    Ints bits = load_ints(lines + pair * kKeyStride * sizeof(Number)) & 0x00010001;
    words[pair % 2] = words[pair % 2] + (bits << pair);
  }
  return words[0] + words[1];
}

// Some queries' attention to one block after another.
template <class Number>
class BlockAttention {
 public:
  BlockAttention(const HeadCache& cache, const Query* queries, int count, float* scratch)
      : cache_(cache),
        queries_(queries),
        count_(count),
        strips_(padded(cache.head_dim) / kGroup),
        sweeps_(ceil_div(count, kAttentionRows) * strips_),
        rounded_(reinterpret_cast<Chunk*>(scratch)) {
    for (int i = 0; i < count; ++i) {
      Head head(queries[i].values, cache.head_dim);
      if (cache.quantised) head.spread();
      query_scales_[i] = Head::scale_for(head.length(), kKeyLength);
      for (int strip = 0; strip < strips_; ++strip) {
        head.round(query_scales_[i], strip * kGroup, rounded_[strip * count + i].numbers);
      }
    }
  }

  // The keys that are read next are those of `next`, at that offset in their pages.
  void attend(int start, const Reach& next, size_t next_offset, float* partials) {
    const Reach reach(queries_, count_, start, start + kBlockPositions);
    from_ = reach.oldest;
    pages_ = ceil_div(larger(reach.slots - from_, 0), kPageSlots);
    stride_ = pages_ * kPageSlots + kLanes;  // an odd number of lines spreads rows over L1
    weights_ = rounded_ + strips_ * count_;
    value_scales_ = reinterpret_cast<float*>(weights_ + pages_ * count_);
    scores_ = value_scales_ + stride_;

    const size_t bytes = piece_bytes(cache_.head_dim, cache_.quantised);
    if (pages_) score({cache_, from_, reach.slots, values_offset(cache_), bytes, pages_, sweeps_});
    softmax(start + kBlockPositions, partials + strips_ * kGroup);
    if (pages_) {
      add_values(
          {cache_, next.oldest, next.slots, next_offset, values_offset(cache_), pages_, sweeps_},
          partials);
    } else {
      for (int i = 0; i < count_; ++i) {
        std::memset(partials + i * partial_floats(cache_.head_dim), 0,
                    strips_ * kGroup * sizeof(float));
      }
    }
  }

 private:
  void score(const Lookahead& lookahead) {
    for (int page = 0; page < pages_; ++page) {
      const int slot = from_ + page * kPageSlots;
      KeyProduct<Number> product = {key_at<Number>(cache_, slot), page, strips_, {}};
      FORERUN_UNROLL
      for (int side = 0; side < kSides; ++side) {
        Ints words = scale_words<Number>(cache_, slot + side * kLanes);
        product.scales[side] = low_bf16(words);
        store(high_bf16(words), value_scales_ + page * kPageSlots + side * kLanes);
      }
      multiply_piece({rounded_, count_, scores_ + page * kPageSlots, stride_, lookahead}, product);
    }
  }

  // Writes each query's peak and total to its tail. A query's steps wait for each other, so each
  // step is taken for all queries before the next.
  void softmax(int end, float* tails) {
    int lengths[kMaxQueries];
    float peaks[kMaxQueries];
    for (int i = 0; i < count_; ++i) {
      lengths[i] = by_position(clipped(queries_[i], end), from_, scores_ + i * stride_);
      peaks[i] = peak_of(scores_ + i * stride_, lengths[i]);
    }
    for (int i = 0; i < count_; ++i, tails += partial_floats(cache_.head_dim)) {
      const Query query = clipped(queries_[i], end);
      float own_scales[kBlockPositions];
      if (query.branch_length) {
        std::memcpy(own_scales, value_scales_, lengths[i] * sizeof(float));
        for_each_of_branch(query, from_, [&](int position, int slot) {
          own_scales[position] = value_scales_[slot];
        });
      }
      const auto [total, scale] =
          weigh(scores_ + i * stride_, query.branch_length ? own_scales : value_scales_, lengths[i],
                peaks[i], query_scales_[i]);
      tails[0] = peaks[i] * query_scales_[i];
      tails[1] = total;
      weight_scales_[i] = scale;
    }
    for (int i = 0; i < count_; ++i) {
      round_weights(clipped(queries_[i], end), from_, scores_ + i * stride_, lengths[i],
                    weight_scales_[i], weights_ + i, pages_, count_);
    }
  }

  void add_values(const Lookahead& lookahead, float* partials) {
    for (int strip = 0; strip < strips_; ++strip) {
      multiply_piece(
          {weights_, count_, partials + strip * kGroup, partial_floats(cache_.head_dim), lookahead},
          ValueProduct<Number>{cache_, from_, pages_, strip, strips_, weight_scales_});
    }
  }

  const HeadCache& cache_;
  const Query* const queries_;
  const int count_, strips_, sweeps_;
  Chunk* const rounded_;  // the queries
  float query_scales_[kMaxQueries], weight_scales_[kMaxQueries];

  // Of the block at hand, whose slots are counted from `from_`.
  int from_, pages_;
  size_t stride_;
  Chunk* weights_;
  float *value_scales_, *scores_;
};

template <class Number>
void attend_blocks(const HeadCache& cache, const Query* queries, int count, int first_block,
                   int blocks, float* partials, float* scratch) {
  BlockAttention<Number> attention(cache, queries, count, scratch);
  const int start = first_block * kBlockPositions;
  const Reach all(queries, count, start, start + blocks * kBlockPositions);
  for (int block = 0; block < blocks; ++block) {
    Reach next = all;
    next.oldest = start + (block + 1) * kBlockPositions;
    // After the last block, this thread most likely goes on to the next KV head.
    const bool last = next.oldest >= all.slots || block == blocks - 1;
    attention.attend(start + block * kBlockPositions, last ? all : next,
                     last * head_page_bytes(cache.head_dim, cache.quantised),
                     partials + block * count * partial_floats(cache.head_dim));
  }
}

void attend(const HeadCache& cache, const Query* queries, int count, int first_block, int blocks,
            float* partials, float* scratch) {
  (cache.quantised ? attend_blocks<int8_t> : attend_blocks<int16_t>)(cache, queries, count,
                                                                     first_block, blocks, partials,
                                                                     scratch);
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
