#include "self_attention.h"

#include <algorithm>
#include <optional>

#include "../elementary.h"

namespace forerun {
namespace {

int heads_in(const Matrix& matrix, const AttentionWeights& weights) {
  require(weights.head_dim >= 2 && weights.head_dim <= kMaxHeadDim, "a head has 2 to 4096 values");
  return matrix.outputs / weights.head_dim;
}

// Allocates a layer's KV, or finds the other layer's KV that it reads.
KvLocation locate_kv(const AttentionWeights& weights, const LayerSetup& setup) {
  if (weights.kv_layer >= 0) {
    require(size_t(weights.kv_layer) < setup.kv_locations.size(),
            "a layer reads KV that does not exist");
    const KvLocation& location = setup.kv_locations[weights.kv_layer];
    require(location.share.head_dim == weights.head_dim &&
                (!location.window || (weights.window > 0 && weights.window <= location.window)),
            "a layer reads KV of another shape");
    return location;
  }
  const int kv_heads = heads_in(weights.key, weights);
  require(setup.kv && kv_heads > 0, "a layer has no KV");
  KvLocation location = {{nullptr, 0, kv_heads, weights.head_dim}, weights.window, setup.layer};
  if (!weights.keeps_only_window)
    location = {setup.kv->take(kv_heads, weights.head_dim, weights.quantises_kv)};
  setup.kv_locations.resize(setup.layer + 1);
  return setup.kv_locations.back() = location;
}

class SelfAttention : public Mixer {
 public:
  SelfAttention(const AttentionWeights& weights, const LayerSetup& setup,
                const KvLocation& location)
      : weights_(weights),
        work_(setup.work),
        kv_location_(location),
        borrows_kv_(!setup.kv),
        kv_heads_(location.share.kv_heads),
        group_(weights.output.inputs / weights.head_dim / kv_heads_),
        query_stride_(weights.head_dim * (1 + weights.gated)),
        value_norm_(weights.norms_values ? weights.head_dim : 0, 1),
        rope_table_(work_.rope_table(weights.rope)),
        queries_(work_.buffer("queries", weights.query.outputs)),
        keys_(work_.buffer("keys", weights.key.outputs)),
        values_(work_.buffer("values", weights.key.outputs)),
        attended_(work_.buffer("attended", weights.output.inputs)),
        concatenated_(
            work_.buffer("joined", weights.hidden_state_norm.empty() ? 0 : 2 * work_.hidden)) {
    if (weights.indexer.key.outputs) indexer_.emplace(weights.indexer, setup, rope_table_);
    if (weights.convolution.projection.outputs) convolution_.emplace(weights.convolution, work_);
  }

  bool writes_cache() const override { return weights_.kv_layer < 0; }

  StateShape state_shape() const override {
    if (!writes_cache() || !kv_location_.window) return {};
    return {0, 0, 0, kv_heads_, weights_.head_dim, kv_location_.window};
  }

  void store() override {
    require(weights_.hidden_state_norm.empty() == !work_.hidden_states,
            "a head, and nothing else, needs a state for each row");
    if (work_.hidden_states) {
      concat_hidden_states();
    } else if (convolution_) {
      convolution_->normalise(weights_.input_norm,
                              {&weights_.query, &weights_.key, &weights_.value});
    } else {
      work_.normalise(weights_.input_norm, {&weights_.query, &weights_.key, &weights_.value,
                                            &weights_.indexer.query, &weights_.indexer.key});
    }
    work_.project({{weights_.query, queries_}, {weights_.key, keys_}, {weights_.value, values_}});
    fill_cache(true);
    if (indexer_) indexer_->store();
  }

  void store_context() override {
    require(weights_.hidden_state_norm.empty() && writes_cache() && !kv_location_.window,
            "this attention has no context apart from its rows");
    work_.prepare(work_.normalised, {&weights_.key, &weights_.value});
    work_.project({{weights_.key, keys_}, {weights_.value, values_}});
    fill_cache(false);
  }

  RowBuffer& mix() override {
    if (indexer_) indexer_->choose();
    plan_tasks();
    AttentionPlan& plan = work_.attention;
    work_.pool.run(int(plan.tasks.size()), [&](int index, int thread) {
      attend(plan.tasks[index], floats_of(work_.scratch[thread]));
    });
    return attended_;
  }

  void project() override {
    if (convolution_) return convolution_->add_to_residual(weights_.output, attended_);
    work_.add_to_residual(weights_.output, attended_, weights_.residual_add);
  }

  void move(const std::vector<int>& pages, const std::vector<int>& sources, int first) override {
    if (writes_cache() && !kv_location_.window) kv_location_.share.move(pages, sources, first);
    if (indexer_) indexer_->move(pages, sources, first);
  }

 private:
  size_t scratch_floats() const {
    return attention_scratch_floats(work_.batch->max_nodes, weights_.head_dim);
  }

  void attend(const AttentionPlan::Task& task, float* scratch) {
    AttentionPlan::Tile& tile = work_.attention.tiles[task.tile];
    const auto row_of = [&](int i) { return (tile.first + i) / group_; };
    const auto head_of = [&](int i) { return tile.kv_head * group_ + (tile.first + i) % group_; };
    Query queries[kMaxQueries];
    for (int i = 0; i < tile.count; ++i) queries[i] = query_of(row_of(i), head_of(i));

    const int size = weights_.head_dim;
    const size_t partial = partial_floats(size), stride = tile.count * partial;
    const bool alone = task.blocks == tile.blocks;
    float* partials = alone ? scratch + scratch_floats() : work_.attention.shared_partials(tile);
    if (task.blocks) {
      work_.kernels.attend(cache_of(work_.batch->rows[row_of(0)], tile.kv_head), queries,
                           tile.count, tile.first_block + task.first_block, task.blocks,
                           partials + task.first_block * stride, scratch);
    }
    if (!alone && !AttentionPlan::finish_task(tile)) return;
    for (int i = 0; i < tile.count; ++i) {
      if (tile.blocks) {
        work_.kernels.merge(queries[i], size, partials + i * partial, tile.blocks, stride);
      } else {  // there is no KV to read yet
        std::fill_n(queries[i].out, size, 0.0f);
      }
      if (weights_.gated) apply_gates(row_of(i), head_of(i));
    }
  }

  void apply_gates(int row, int head) {
    const int size = weights_.head_dim;
    float *gates = queries_[row] + head * query_stride_ + size, *out = attended_[row] + head * size;
    work_.kernels.activate({Activation::Kind::sigmoid}, gates, out, size);
    std::copy_n(gates, size, out);
  }

  HeadCache cache_of(const Row& row, int kv_head) const {
    if (!kv_location_.window) return kv_location_.share.head(kv_head, row.pages);
    WindowPages& window = row.state->layer(kv_location_.layer).window;
    return window.cache().head(kv_head, window.pages());
  }

  Query query_of(int row_index, int head) const {
    const Row& row = work_.batch->rows[row_index];
    const int newest = weights_.shared_window ? row.tree_start : row.position;
    Query query = {queries_[row_index] + head * query_stride_,
                   attended_[row_index] + head * weights_.head_dim,
                   weights_.window ? larger(newest + 1 - weights_.window, 0) : 0,
                   row.tree_end,
                   0,
                   nullptr,
                   weights_.sinks.empty() ? -INFINITY : weights_.sinks[head]};
    if (weights_.bidirectional || borrows_kv_) return query;
    query.linear_end = row.linear_end;
    query.branch_length = int(row.branch.size());
    query.branch = row.branch.data();
    if (indexer_) query.masked = indexer_->masked(row_index);
    return query;
  }

  void concat_hidden_states() {
    const int size = work_.hidden;
    work_.inputs.reset(work_.rows, {&weights_.query, &weights_.key, &weights_.value});
    work_.pool.run(work_.rows, [&](int row, int) {
      float *residual = work_.residual[row], *normalised = work_.normalised[row];
      const auto put_normed = [&](const Norm& norm, int offset) {
        work_.apply_norm(norm, residual, normalised);
        std::copy_n(normalised, size, concatenated_[row] + offset);
      };
      put_normed(weights_.input_norm, 0);
      std::copy_n(work_.hidden_states + size_t(row) * size, size, residual);
      put_normed(weights_.hidden_state_norm, size);
      if (weights_.norm_before_residual) std::copy_n(normalised, size, residual);
      work_.inputs.set_row(row, concatenated_[row]);
    });
  }

  void finish_head(float* head, const Norm& norm, int row, float scale) {
    const int size = weights_.head_dim, pairs = int(weights_.rope.frequencies.size());
    if (!norm.empty()) work_.norm_head(norm, head, work_.epsilon);
    work_.kernels.apply_rope(head, rope_table_.cos[row], rope_table_.sin[row], pairs, scale);
    for (int i = 2 * pairs; i < size; ++i) head[i] *= scale;
  }

  // Stores keys and values, and finishes the queries if asked. A task has one KV head and a page's
  // worth of rows, since a page's slots share cache lines.
  void fill_cache(bool with_queries) {
    const int strips = ceil_div(work_.rows, kPageSlots);
    const int stores = writes_cache() ? kv_heads_ * strips : 0;
    work_.pool.run(stores + with_queries * work_.rows, [&](int task, int) {
      if (const int row = task - stores; row >= 0) {
        const int periods = work_.batch->rows[row].position / weights_.query_period;
        const float growth = weights_.query_growth * portable_log1p(float(periods));
        for (int head = 0; head < kv_heads_ * group_; ++head) {
          finish_head(queries_[row] + head * query_stride_, weights_.query_norm, row,
                      weights_.score_scale * (1 + growth));
        }
        return;
      }
      const int first = task % strips * kPageSlots;
      const int end = smaller(first + kPageSlots, work_.rows), kv_head = task / strips;
      for (int row = first; row < end; ++row) prefetch_head(row, kv_head, row == first);
      for (int row = first; row < end; ++row) store_head(row, kv_head);
    });
  }

  // Prefetches what store_head reads and writes. A page's slots share the cache lines of their
  // keys.
  void prefetch_head(int row_index, int kv_head, bool is_first) {
    const int size = weights_.head_dim;
    const Row& row = work_.batch->rows[row_index];
    prefetch_for_write(keys_[row_index] + kv_head * size, size);
    prefetch_for_write(values_[row_index] + kv_head * size, size);
    if (is_first || row.slot % kPageSlots == 0) {
      const HeadCache cache = cache_of(row, kv_head);
      prefetch_for_write(key_piece(cache, row.slot), head_page_bytes(size, cache.quantised));
    }
  }

  void store_head(int row_index, int kv_head) {
    const int size = weights_.head_dim;
    const Row& row = work_.batch->rows[row_index];
    float *key = keys_[row_index] + kv_head * size, *value = values_[row_index] + kv_head * size;
    if (!weights_.value.outputs) std::copy_n(key, size, value);
    if (!value_norm_.empty()) work_.norm_head(value_norm_, value, work_.epsilon);
    finish_head(key, weights_.key_norm, row_index, 1);
    work_.kernels.store(cache_of(row, kv_head), row.slot, key, value);
  }

  AttentionPlan::Tile tile_of(int first, int count) const {
    int oldest = INT32_MAX, end = 0;
    for (int row = first / group_; row <= (first + count - 1) / group_; ++row) {
      const Query query = query_of(row, 0);
      oldest = smaller(oldest, query.first);
      end = larger(end, query.linear_end + query.branch_length);
    }
    const int first_block = oldest / kAttentionBlockSize;
    return {0, first, count, first_block, ceil_div(end, kAttentionBlockSize) - first_block};
  }

  void plan_tasks() {
    std::vector<AttentionPlan::Tile>& tiles = work_.attention.tiles;
    tiles.clear();
    const int threads = work_.pool.threads();
    const int max_queries =
        AttentionPlan::queries_per_tile(work_.rows * group_ * kv_heads_, threads);
    int first = 0;
    for (int end : work_.batch->segment_ends) {
      for (int left = ceil_div(end * group_ - first, max_queries); left > 0; --left) {
        tiles.push_back(tile_of(first, ceil_div(end * group_ - first, left)));
        first += tiles.back().count;
      }
    }
    const int tiles_per_head = int(tiles.size());
    for (int index = tiles_per_head; index < kv_heads_ * tiles_per_head; ++index) {
      tiles.push_back(tiles[index % tiles_per_head]);
      tiles.back().kv_head = index / tiles_per_head;
    }
    work_.attention.split_into_tasks(threads, weights_.head_dim);
    work_.reserve_scratch(scratch_floats() + work_.attention.unshared_floats);
  }

  const AttentionWeights weights_;
  Workspace& work_;
  const KvLocation kv_location_;
  const bool borrows_kv_;
  const int kv_heads_, group_;  // a group is the query heads that share a KV head
  const int query_stride_;
  const Norm value_norm_;
  RopeTable& rope_table_;
  RowBuffer &queries_, &keys_, &values_, &attended_, &concatenated_;
  std::optional<Indexer> indexer_;
  std::optional<DynamicConvolution> convolution_;
};

}  // namespace

size_t page_bytes(const AttentionWeights& weights) {
  const int kv_heads = heads_in(weights.key, weights);
  if (weights.keeps_only_window) return 0;
  return KvCache::page_bytes(kv_heads, weights.head_dim, weights.quantises_kv) +
         KvCache::page_bytes(1, weights.indexer.key.outputs);
}

std::unique_ptr<Mixer> build(const AttentionWeights& weights, const LayerSetup& setup) {
  const int size = weights.head_dim, hidden = setup.work.hidden;
  const int heads = heads_in(weights.query, weights) / (1 + weights.gated);
  const int min_window = setup.kv ? weights.keeps_only_window : 2 * (weights.window != 0);
  require(weights.window >= min_window, "a layer's window is out of range");
  const KvLocation location = locate_kv(weights, setup);
  require(heads > 0 && heads % location.share.kv_heads == 0,
          "query heads must be a multiple of KV heads");
  const int keys = location.share.kv_heads * size;
  const int inputs = weights.hidden_state_norm.empty() ? hidden : 2 * hidden;
  const bool has_keys = weights.kv_layer < 0, has_values = weights.value.outputs;
  require(sized(weights.query, heads * size * (1 + weights.gated), inputs) &&
              (has_keys ? sized(weights.key, keys, inputs) : !weights.key.outputs) &&
              (!has_values || (has_keys && sized(weights.value, keys, inputs))) &&
              sized(weights.output, hidden, heads * size),
          "a layer's attention weights have the wrong shape");
  require(setup.work.fits_input(weights.input_norm) && absent_or_sized(weights.query_norm, size) &&
              absent_or_sized(weights.key_norm, size) &&
              absent_or_sized(weights.residual_add.norm, hidden) &&
              absent_or_sized(weights.hidden_state_norm, hidden) &&
              absent_or_sized(weights.sinks, heads),
          "a layer's norms have the wrong size");
  require(!weights.indexer.key.outputs ||
              (has_keys && !weights.window && weights.hidden_state_norm.empty() &&
               !weights.convolution.projection.outputs),
          "only full attention can have an indexer");
  require(weights.query_period > 0, "the period of the queries' scale must be positive");
  require(2 * weights.rope.frequencies.size() <= size_t(size), "RoPE is wider than a head");
  return std::make_unique<SelfAttention>(weights, setup, location);
}

}  // namespace forerun
