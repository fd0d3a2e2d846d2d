#include "indexer.h"

#include <cmath>
#include <functional>

#include "../rounding.h"

namespace forerun {
namespace {

KvCache checked_cache(const IndexerWeights& weights, const Site& site, const Rope& rope) {
  const int size = weights.key.outputs, hidden = site.work.hidden;
  require(site.kv && size > 0 && size <= kMaxHeadDim && size % kLanes == 0 &&
              2 * rope.frequencies.size() <= size_t(size) && sized(weights.key, size, hidden) &&
              sized(weights.query, weights.query.outputs / size * size, hidden) &&
              sized(weights.query_norm, size) && sized(weights.key_norm, size) &&
              weights.block > 0 && weights.chosen > 0,
          "an indexer has the wrong shape");
  return site.kv->take(1, size);
}

}  // namespace

Indexer::Indexer(const IndexerWeights& weights, const Site& site, Rotation& rotation)
    : cache_(checked_cache(weights, site, rotation.rope)),
      weights_(weights),
      work_(site.work),
      rotation_(rotation),
      size_(weights.key.outputs),
      queries_(work_.buffer("index queries", weights.query.outputs)),
      keys_(work_.buffer("index keys", size_)),
      pooled_(size_),
      cos_(rotation.rope.frequencies.size()),
      sin_(cos_),
      unseen_(work_.unseen) {}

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
  for (int number = 0; number < work_.rows; ++number) {  // in order, as a block needs its ancestors
    const Row& row = work_.batch->rows[number];
    std::fill(pooled_.begin(), pooled_.end(), 0.0f);
    if ((row.position + 1) % weights_.block == 0) pool_block(row, keys_[number], pooled_.data());
    uint16_t* halves = keys_at(row.pages, row.slot);
    std::transform(keys_[number], keys_[number] + size_, halves, float_to_half);
    std::transform(pooled_.begin(), pooled_.end(), halves + size_, float_to_half);
  }
}

void Indexer::pool_block(const Row& row, const float* key, float* out) {
  const int first = row.position + 1 - weights_.block;
  for (int position = first; position < row.position; ++position) {
    const uint16_t* halves = keys_at(row.pages, row.slot_of(position));
    for (int i = 0; i < size_; ++i) out[i] += half_to_float(halves[i]);
  }
  for (int i = 0; i < size_; ++i) out[i] = (out[i] + key[i]) / float(weights_.block);
  work_.norm_head(weights_.key_norm, out, work_.epsilon);
  rotation_.rope.angles(first, cos_.data(), sin_.data());
  work_.kernels.rotate(out, cos_.data(), sin_.data(), int(cos_.size()), 1);
}

void Indexer::choose() {
  if (unseen_.size() < size_t(work_.rows)) unseen_.resize(work_.rows);
  for (int number = 0; number < work_.rows; ++number) {
    const int length = work_.batch->rows[number].position + 1;
    unseen_[number].assign(length / weights_.block > weights_.chosen ? length : 0, 0);
  }
  work_.reserve_scratch(2 * size_t(work_.batch->most_slots));
  work_.pool.run(work_.rows, [&](int row, int thread) {
    if (unseen(row)) choose_for(row, floats_of(work_.scratch[thread]));
  });
}

void Indexer::choose_for(int number, float* scratch) {
  const Row& row = work_.batch->rows[number];
  const int heads = weights_.query.outputs / size_, blocks = (row.position + 1) / weights_.block;
  for (int head = 0; head < heads; ++head) {
    float* query = queries_[number] + head * size_;
    work_.norm_head(weights_.query_norm, query, work_.epsilon);
    work_.kernels.rotate(query, rotation_.cos[number], rotation_.sin[number], int(cos_.size()), 1);
  }
  float *scores = scratch, *ranked = scratch + blocks;
  for (int block = 0; block < blocks; ++block) {
    const int slot = row.slot_of((block + 1) * weights_.block - 1);
    scores[block] = ranked[block] =
        work_.kernels.index_score(queries_[number], heads, size_, keys_at(row.pages, slot) + size_);
  }
  std::nth_element(ranked, ranked + weights_.chosen - 1, ranked + blocks, std::greater<>());
  const float least = ranked[weights_.chosen - 1];
  // Of blocks that tie for the last places, the earliest are taken.
  auto ties = std::count(ranked, ranked + weights_.chosen, least);
  for (int block = 0; block < blocks; ++block) {
    if (scores[block] > least || (scores[block] == least && ties-- > 0)) continue;
    std::fill_n(&unseen_[number][block * weights_.block], weights_.block, 1);
  }
}

}  // namespace forerun
