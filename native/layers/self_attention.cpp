#include "self_attention.h"

#include <algorithm>

#include "../require.h"

namespace forerun {
namespace {

constexpr int kMaxHeadDim = 4096;

int kv_heads_of(const AttentionWeights& weights) {
  require(weights.head_dim >= 2 && weights.head_dim <= kMaxHeadDim, "a head has 2 to 4096 values");
  const int heads = weights.query.outputs / weights.head_dim;
  const int kv_heads = weights.key.outputs / weights.head_dim;
  require(heads > 0 && kv_heads > 0 && heads % kv_heads == 0,
          "query heads must be a multiple of KV heads");
  return kv_heads;
}

class SelfAttention : public Mixer {
 public:
  SelfAttention(const AttentionWeights& weights, Workspace& work, KvMemory& kv)
      : weights_(weights),
        work_(work),
        kv_heads_(kv_heads_of(weights)),
        group_(weights.query.outputs / weights.key.outputs),
        cache_(kv.take(kv_heads_, weights.head_dim)),
        rotation_(work.rotation(weights.rope)),
        queries_(work.buffer("queries", weights.query.outputs)),
        keys_(work.buffer("keys", weights.key.outputs)),
        values_(work.buffer("values", weights.key.outputs)),
        attended_(work.buffer("attended", weights.query.outputs)),
        joined_(work.buffer("joined", weights.state_norm.empty() ? 0 : 2 * work.hidden)) {}

  void store() override {
    require(weights_.state_norm.empty() == !work_.states,
            "a head, and nothing else, needs a state for each row");
    if (work_.states) {
      join_states();
    } else {
      work_.normalise(weights_.input_norm, {&weights_.query, &weights_.key, &weights_.value});
    }
    project_qkv(true);
    fill_cache(true);
  }

  void store_context() override {
    require(weights_.state_norm.empty(), "a head has no context apart from its rows");
    work_.inputs.reset(work_.rows, {&weights_.key, &weights_.value});
    work_.pool.run(work_.rows,
                   [&](int row, int) { work_.inputs.set_row(row, work_.normalised[row]); });
    project_qkv(false);
    fill_cache(false);
  }

  Rows& mix() override {
    plan_tasks();
    const std::vector<Row>& rows = work_.batch->rows;
    work_.pool.run(int(tasks_.size()), [&](int index, int thread) {
      const Task& task = tasks_[index];
      Query queries[kMaxQueries];
      for (int i = 0; i < task.count; ++i) {
        const int number = (task.first + i) / group_;
        const int column = (task.kv_head * group_ + (task.first + i) % group_) * weights_.head_dim;
        queries[i] = query_of(rows[number], queries_[number] + column, attended_[number] + column);
      }
      work_.kernels.attend(cache_.head(task.kv_head, rows[task.first / group_].pages), queries,
                           task.count, reinterpret_cast<float*>(work_.scratch[thread].data()));
    });
    return attended_;
  }

  void project() override {
    work_.inputs.reset(work_.rows, {&weights_.output});
    work_.pool.run(work_.rows, [&](int row, int) { work_.inputs.set_row(row, attended_[row]); });
    work_.add_to_residual(weights_.output, work_.inputs, weights_.output_norm);
  }

  void move(const std::vector<int>& pages, const std::vector<int>& sources, int first) override {
    cache_.move(pages, sources, first);
  }

 private:
  // Queries first to first + count - 1 of a KV head, numbered row by row.
  struct Task {
    int kv_head, first, count;
  };

  Query query_of(const Row& row, const float* values, float* out) const {
    const int newest = weights_.shared_window ? row.tree_start : row.position;
    const int first = weights_.window ? larger(newest + 1 - weights_.window, 0) : 0;
    if (weights_.bidirectional) return {values, out, first, row.tree_end, 0, nullptr};
    return {values, out, first, row.in_line, int(row.branch.size()), row.branch.data()};
  }

  void join_states() {
    const int size = work_.hidden;
    work_.inputs.reset(work_.rows, {&weights_.query, &weights_.key, &weights_.value});
    work_.pool.run(work_.rows, [&](int row, int) {
      float *residual = work_.residual[row], *normalised = work_.normalised[row];
      const auto join = [&](const Norm& norm, int place) {
        work_.kernels.rms_norm(residual, norm.data(), size, work_.epsilon, normalised);
        std::copy_n(normalised, size, joined_[row] + place);
      };
      join(weights_.input_norm, 0);
      std::copy_n(work_.states + size_t(row) * size, size, residual);
      join(weights_.state_norm, size);
      if (weights_.norm_before_residual) std::copy_n(normalised, size, residual);
      work_.inputs.set_row(row, joined_[row]);
    });
  }

  void project_qkv(bool with_queries) {
    const Inputs& inputs = work_.inputs;
    const int query_end = with_queries ? output_groups(weights_.query) : 0;
    const int key_end = query_end + output_groups(weights_.key);
    work_.pool.run(key_end + output_groups(weights_.value), [&](int task, int) {
      if (task < query_end) {
        inputs.multiply(weights_.query, task, queries_[0], queries_.stride());
      } else if (task < key_end) {
        inputs.multiply(weights_.key, task - query_end, keys_[0], keys_.stride());
      } else {
        inputs.multiply(weights_.value, task - key_end, values_[0], values_.stride());
      }
    });
  }

  void finish_head(float* head, const Norm& norm, int row, float scale) {
    const int size = weights_.head_dim, pairs = int(weights_.rope.frequencies.size());
    if (!norm.empty()) {
      float alone[kMaxHeadDim];
      std::fill(std::copy_n(head, size, alone), alone + padded(size), 0.0f);
      work_.kernels.rms_norm(alone, norm.data(), size, work_.epsilon, head);
    }
    work_.kernels.rotate(head, rotation_.cos[row], rotation_.sin[row], pairs, scale);
    for (int i = 2 * pairs; i < size; ++i) head[i] *= scale;
  }

  // Split by head, since neighbouring slots of one head share cache lines.
  void fill_cache(bool with_queries) {
    const int size = weights_.head_dim, queries = with_queries ? group_ : 0;
    const std::vector<Row>& rows = work_.batch->rows;
    work_.pool.run(kv_heads_, [&](int kv_head, int) {
      for (int row = 0; row < work_.rows; ++row) {
        for (int head = kv_head * group_; head < kv_head * group_ + queries; ++head) {
          finish_head(queries_[row] + head * size, weights_.query_norm, row, weights_.score_scale);
        }
        float* key = keys_[row] + kv_head * size;
        finish_head(key, weights_.key_norm, row, 1);
        work_.kernels.store(cache_.head(kv_head, rows[row].pages), rows[row].slot, key,
                            values_[row] + kv_head * size);
      }
    });
  }

  void plan_tasks() {
    tasks_.clear();
    for (int kv_head = 0; kv_head < kv_heads_; ++kv_head) {
      int first = 0;
      for (int end : work_.batch->segment_ends) {
        for (int tasks = ceil_div(end * group_ - first, kMaxQueries); tasks > 0; --tasks) {
          const int count = ceil_div(end * group_ - first, tasks);
          tasks_.push_back({kv_head, first, count});
          first += count;
        }
      }
    }
    const size_t floats = attention_scratch_floats(work_.batch->most_slots, weights_.head_dim);
    for (std::vector<CacheLine>& scratch : work_.scratch) {
      if (scratch.size() < floats / kLanes) scratch.resize(floats / kLanes);
    }
  }

  const AttentionWeights weights_;
  Workspace& work_;
  const int kv_heads_, group_;  // a group is the query heads that share a KV head
  const KvCache cache_;
  Rotation& rotation_;
  Rows &queries_, &keys_, &values_, &attended_, &joined_;
  std::vector<Task> tasks_;
};

}  // namespace

size_t page_bytes(const AttentionWeights& weights) {
  return KvCache::page_bytes(kv_heads_of(weights), weights.head_dim);
}

std::unique_ptr<Mixer> build(const AttentionWeights& weights, Workspace& work, KvMemory& kv) {
  const int size = weights.head_dim, keys = kv_heads_of(weights) * size;
  const int hidden = work.hidden, queries = weights.query.outputs / size * size;
  const int inputs = weights.state_norm.empty() ? hidden : 2 * hidden;
  require(sized(weights.query, queries, inputs) && sized(weights.key, keys, inputs) &&
              sized(weights.value, keys, inputs) && sized(weights.output, hidden, queries),
          "a layer's attention weights have the wrong shape");
  require(int(weights.input_norm.size()) == hidden && absent_or_sized(weights.query_norm, size) &&
              absent_or_sized(weights.key_norm, size) &&
              absent_or_sized(weights.output_norm, hidden) &&
              absent_or_sized(weights.state_norm, hidden),
          "a layer's norms have the wrong size");
  require(2 * weights.rope.frequencies.size() <= size_t(size), "RoPE is wider than a head");
  require(weights.window >= 0, "a layer's window is out of range");
  return std::make_unique<SelfAttention>(weights, work, kv);
}

}  // namespace forerun
