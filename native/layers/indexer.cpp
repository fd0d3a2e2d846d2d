#include "indexer.h"

#include <cmath>
#include <functional>

#include "../rounding.h"

namespace forerun {
namespace {

KvCache checked_cache(const IndexerWeights& weights, const LayerSetup& setup, const Rope& rope) {
  const int size = weights.key.outputs, hidden = setup.work.hidden;
  require(setup.kv && size > 0 && size <= kMaxHeadDim && size % kLanes == 0 &&
              2 * rope.frequencies.size() <= size_t(size) && sized(weights.key, size, hidden) &&
              sized(weights.query, weights.query.outputs / size * size, hidden) &&
              sized(weights.query_norm, size) && sized(weights.key_norm, size) &&
              weights.block_size > 0 && weights.chosen > 0,
          "an indexer has the wrong shape");
  return setup.kv->take(1, size);
}

}  // namespace

Indexer::Indexer(const IndexerWeights& weights, const LayerSetup& setup, RopeTable& rope_table)
    : cache_(checked_cache(weights, setup, rope_table.rope)),
      weights_(weights),
      work_(setup.work),
      rope_table_(rope_table),
      size_(weights.key.outputs),
      queries_(work_.buffer("index queries", weights.query.outputs)),
      keys_(work_.buffer("index keys", size_)),
      pooled_(size_),
      cos_(rope_table.rope.frequencies.size()),
      sin_(cos_),
      masked_(work_.masked) {}

uint16_t* Indexer::keys_at(const int* pages, int slot) const {
  return reinterpret_cast<uint16_t*>(key_piece(cache_.head(0, pages), slot)) +
         slot % kPageSlots * 2 * size_;
}

void Indexer::move(const std::vector<int>& pages, const std::vector<int>& sources,
                   int first) const {
  for (int source : sources) {
    std::memmove(keys_at(pages.data(), first++), keys_at(pages.data(), source),
                 2 * size_ * sizeof(uint16_t));
  }
}

void Indexer::store() {
  work_.project({{weights_.query, queries_}, {weights_.key, keys_}});
  // Rows go in order, because an index block's key needs the keys of the row's ancestors.
  for (int row_index = 0; row_index < work_.rows; ++row_index) {
    const Row& row = work_.batch->rows[row_index];
    std::fill(pooled_.begin(), pooled_.end(), 0.0f);
    if ((row.position + 1) % weights_.block_size == 0)
      pool_block(row, keys_[row_index], pooled_.data());
    uint16_t* halves = keys_at(row.pages, row.slot);
    std::transform(keys_[row_index], keys_[row_index] + size_, halves, float_to_half);
    std::transform(pooled_.begin(), pooled_.end(), halves + size_, float_to_half);
  }
}

void Indexer::pool_block(const Row& row, const float* key, float* out) {
  const int first = row.position + 1 - weights_.block_size;
  for (int position = first; position < row.position; ++position) {
    const uint16_t* halves = keys_at(row.pages, row.slot_of(position));
    for (int i = 0; i < size_; ++i) out[i] += half_to_float(halves[i]);
  }
  for (int i = 0; i < size_; ++i) out[i] = (out[i] + key[i]) / float(weights_.block_size);
  work_.norm_head(weights_.key_norm, out, work_.epsilon);
  rope_table_.rope.angles(first, cos_.data(), sin_.data());
  work_.kernels.apply_rope(out, cos_.data(), sin_.data(), int(cos_.size()), 1);
}

void Indexer::choose() {
  if (masked_.size() < size_t(work_.rows)) masked_.resize(work_.rows);
  for (int row_index = 0; row_index < work_.rows; ++row_index) {
    const int length = work_.batch->rows[row_index].position + 1;
    masked_[row_index].assign(length / weights_.block_size > weights_.chosen ? length : 0, 0);
  }
  work_.reserve_scratch(2 * size_t(work_.batch->max_slots));
  work_.pool.run(work_.rows, [&](int row, int thread) {
    if (masked(row)) choose_for(row, floats_of(work_.scratch[thread]));
  });
}

void Indexer::choose_for(int row_index, float* scratch) {
  const Row& row = work_.batch->rows[row_index];
  const int heads = weights_.query.outputs / size_,
            blocks = (row.position + 1) / weights_.block_size;
  for (int head = 0; head < heads; ++head) {
    float* query = queries_[row_index] + head * size_;
    work_.norm_head(weights_.query_norm, query, work_.epsilon);
    work_.kernels.apply_rope(query, rope_table_.cos[row_index], rope_table_.sin[row_index],
                             int(cos_.size()), 1);
  }
  float *scores = scratch, *ranked = scratch + blocks;
  for (int block = 0; block < blocks; ++block) {
    const int slot = row.slot_of((block + 1) * weights_.block_size - 1);
    scores[block] = ranked[block] = work_.kernels.index_score(queries_[row_index], heads, size_,
                                                              keys_at(row.pages, slot) + size_);
  }
  std::nth_element(ranked, ranked + weights_.chosen - 1, ranked + blocks, std::greater<>());
  const float threshold = ranked[weights_.chosen - 1];
  // Among index blocks that tie at the threshold, the earliest are chosen.
  auto ties = std::count(ranked, ranked + weights_.chosen, threshold);
  for (int block = 0; block < blocks; ++block) {
    if (scores[block] > threshold || (scores[block] == threshold && ties-- > 0)) continue;
    std::fill_n(&masked_[row_index][block * weights_.block_size], weights_.block_size, 1);
  }
}

}  // namespace forerun
