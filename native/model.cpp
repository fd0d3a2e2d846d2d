#include "model.h"

#include <algorithm>
#include <cmath>

#include "pack.h"
#include "require.h"

namespace forerun {
namespace {

// Keeps sums of slots and positions far from overflow.
constexpr int kMaxContext = 1 << 24;

}  // namespace

Model::Model(Weights weights, int context, uint8_t* kv_memory, size_t kv_bytes,
             const Kernels& kernels, Pool& pool)
    : weights_(std::move(weights)),
      shape_(weights_),
      context_(context),
      cache_(int(weights_.layers.size()), shape_.kv_heads, shape_.head_dim, kv_memory, kv_bytes),
      kernels_(kernels),
      pool_(pool),
      residual_(shape_.hidden),
      normalised_(shape_.hidden),
      queries_(shape_.heads * shape_.head_dim),
      keys_(shape_.kv_heads * shape_.head_dim),
      values_(shape_.kv_heads * shape_.head_dim),
      attended_(shape_.heads * shape_.head_dim),
      gate_(shape_.intermediate),
      up_(shape_.intermediate),
      branch_(shape_.hidden),
      joined_(shape_.is_head ? 2 * shape_.hidden : 0),
      cos_(shape_.head_dim / 2 * int(weights_.ropes.size())),
      sin_(shape_.head_dim / 2 * int(weights_.ropes.size())),
      inputs_(kernels),
      gated_(kernels),
      attention_scratch_(pool.threads()) {
  require(context > 0 && context <= kMaxContext, "the context must be from 1 to 16777216");
}

void Model::forward(const Batch& batch, float* logits, const std::function<void()>& between_layers,
                    const Hidden& hidden) {
  const auto reservation = pool_.reserve();
  begin(batch);
  int rows = int(batch.rows.size());
  for (int index = 0; index < shape_.layers; ++index) {
    const Layer& layer = weights_.layers[index];
    const bool last = index == shape_.layers - 1;
    for (int row = 0; row < rows; ++row) tap(hidden, index, row, residual_[row]);
    if (shape_.is_head && index == 0) {
      join_states(rows, hidden.states);
    } else {
      normalise(rows, layer.attention_norm, {&layer.query, &layer.key, &layer.value});
    }
    project_qkv(layer);
    fill_cache(index, batch);
    if (last && batch.output_rows.empty()) return;
    attend(index, batch);
    if (last) rows = keep_output_rows(batch);
    project_attention(layer, rows);
    feed_forward(layer, rows);
    between_layers();
  }
  normalise(rows, weights_.final_norm, {&weights_.head});
  Rows& finals = shape_.is_head && !weights_.norm_output ? residual_ : normalised_;
  for (int row = 0; row < rows; ++row)
    tap(hidden, shape_.layers, batch.output_rows[row], finals[row]);
  const std::vector<int>& scored = hidden.scored;
  pool_.run(scored.empty() ? output_groups(weights_.head) : int(scored.size()), [&](int task, int) {
    const int group = scored.empty() ? task : scored[task];
    inputs_.multiply(weights_.head, group, logits, padded(shape_.outputs));
  });
}

void Model::move(const std::vector<int>& pages, const std::vector<int>& sources, int first) {
  const auto reservation = pool_.reserve();
  cache_.move(pages, sources, first);
}

void Model::begin(const Batch& batch) {
  for (Rows* buffer : {&residual_, &normalised_, &queries_, &keys_, &values_, &attended_, &gate_,
                       &up_, &branch_, &joined_, &cos_, &sin_}) {
    buffer->reserve(int(batch.rows.size()));
  }
  plan_attention(batch);
  pool_.run(int(batch.rows.size()), [&](int row, int) {
    std::fill_n(residual_[row], padded(shape_.hidden), 0.0f);
    unpack_row(weights_.embedding, batch.rows[row].token, residual_[row]);
    for (int i = 0; i < shape_.hidden; ++i) residual_[row][i] *= weights_.embedding_scale;
    for (size_t kind = 0; kind < weights_.ropes.size(); ++kind) {
      const Rope& rope = weights_.ropes[kind];
      for (size_t pair = 0; pair < rope.frequencies.size(); ++pair) {
        const float angle = float(batch.rows[row].position) * rope.frequencies[pair];
        cos_[row][kind * (shape_.head_dim / 2) + pair] = std::cos(angle) * rope.magnitude;
        sin_[row][kind * (shape_.head_dim / 2) + pair] = std::sin(angle) * rope.magnitude;
      }
    }
  });
}

void Model::plan_attention(const Batch& batch) {
  const int group = shape_.heads / shape_.kv_heads;
  attention_tasks_.clear();
  for (int kv_head = 0; kv_head < shape_.kv_heads; ++kv_head) {
    int first = 0;
    for (int end : batch.segment_ends) {
      for (int tasks = ceil_div(end * group - first, kMaxQueries); tasks > 0; --tasks) {
        const int count = ceil_div(end * group - first, tasks);
        attention_tasks_.push_back({kv_head, first, count});
        first += count;
      }
    }
  }
  const size_t lines = attention_scratch_floats(batch.most_slots, shape_.head_dim) / kLanes;
  for (std::vector<CacheLine>& scratch : attention_scratch_) {
    if (scratch.size() < lines) scratch.resize(lines);
  }
}

void Model::normalise(int rows, const Norm& weights, std::initializer_list<const Matrix*> readers) {
  inputs_.reset(rows, readers);
  pool_.run(rows, [&](int row, int) {
    kernels_.rms_norm(residual_[row], weights.data(), shape_.hidden, weights_.epsilon,
                      normalised_[row]);
    inputs_.set_row(row, normalised_[row]);
  });
}

// Attention reads the embedding beside the state, and the state takes its place in the residual.
void Model::join_states(int rows, const float* states) {
  const Layer& layer = weights_.layers[0];
  const int size = shape_.hidden;
  inputs_.reset(rows, {&layer.query, &layer.key, &layer.value});
  pool_.run(rows, [&](int row, int) {
    const auto join = [&](const Norm& norm, int place) {
      kernels_.rms_norm(residual_[row], norm.data(), size, weights_.epsilon, normalised_[row]);
      std::copy_n(normalised_[row], size, joined_[row] + place);
    };
    join(layer.attention_norm, 0);
    std::copy_n(states + size_t(row) * size, size, residual_[row]);
    join(layer.state_norm, size);
    if (weights_.norm_before_residual) std::copy_n(normalised_[row], size, residual_[row]);
    inputs_.set_row(row, joined_[row]);
  });
}

void Model::tap(const Hidden& hidden, int layer, int row, const float* values) const {
  for (size_t tap = 0; tap < hidden.taps.size(); ++tap) {
    if (hidden.taps[tap] != layer) continue;
    const size_t place = row * hidden.taps.size() + tap;
    std::copy_n(values, shape_.hidden, hidden.tapped + place * padded(shape_.hidden));
  }
}

void Model::project_qkv(const Layer& layer) {
  const int query_end = output_groups(layer.query);
  const int key_end = query_end + output_groups(layer.key);
  pool_.run(key_end + output_groups(layer.value), [&](int task, int) {
    if (task < query_end) {
      inputs_.multiply(layer.query, task, queries_[0], queries_.stride());
    } else if (task < key_end) {
      inputs_.multiply(layer.key, task - query_end, keys_[0], keys_.stride());
    } else {
      inputs_.multiply(layer.value, task - key_end, values_[0], values_.stride());
    }
  });
}

void Model::finish_head(float* head, const Norm& norm, int rope, int row, float scale) {
  const int size = shape_.head_dim, pairs = int(weights_.ropes[rope].frequencies.size());
  if (!norm.empty()) {
    float alone[kMaxHeadDim];
    std::fill(std::copy_n(head, size, alone), alone + padded(size), 0.0f);
    kernels_.rms_norm(alone, norm.data(), size, weights_.epsilon, head);
  }
  const int first = rope * (size / 2);
  kernels_.rotate(head, cos_[row] + first, sin_[row] + first, pairs, scale);
  for (int i = 2 * pairs; i < size; ++i) head[i] *= scale;
}

// Split by head, since neighbouring slots of one head share cache lines.
void Model::fill_cache(int layer, const Batch& batch) {
  const int size = shape_.head_dim, group = shape_.heads / shape_.kv_heads;
  const Layer& weights = weights_.layers[layer];
  pool_.run(shape_.kv_heads, [&](int kv_head, int) {
    for (int row = 0; row < int(batch.rows.size()); ++row) {
      for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
        finish_head(queries_[row] + head * size, weights.query_norm, weights.rope, row,
                    weights_.score_scale);
      }
      float* key = keys_[row] + kv_head * size;
      finish_head(key, weights.key_norm, weights.rope, row, 1);
      kernels_.store(cache_.head(layer, kv_head, batch.rows[row].pages), batch.rows[row].slot, key,
                     values_[row] + kv_head * size);
    }
  });
}

void Model::attend(int layer, const Batch& batch) {
  const int group = shape_.heads / shape_.kv_heads, window = weights_.layers[layer].window;
  pool_.run(int(attention_tasks_.size()), [&](int index, int thread) {
    const AttentionTask& task = attention_tasks_[index];
    Query queries[kMaxQueries];
    for (int i = 0; i < task.count; ++i) {
      const int number = (task.first + i) / group;
      const int column = (task.kv_head * group + (task.first + i) % group) * shape_.head_dim;
      const Row& row = batch.rows[number];
      const int first = window ? larger(row.position + 1 - window, 0) : 0;
      queries[i] = {queries_[number] + column, attended_[number] + column, first, row.in_line,
                    int(row.branch.size()),    row.branch.data()};
    }
    kernels_.attend(cache_.head(layer, task.kv_head, batch.rows[task.first / group].pages), queries,
                    task.count, reinterpret_cast<float*>(attention_scratch_[thread].data()));
  });
}

// Once the last layer's KV is stored, nothing depends on the other rows.
int Model::keep_output_rows(const Batch& batch) {
  int kept = 0;
  for (int row : batch.output_rows) {
    if (row != kept) {
      std::copy_n(residual_[row], residual_.stride(), residual_[kept]);
      std::copy_n(attended_[row], attended_.stride(), attended_[kept]);
    }
    ++kept;
  }
  return kept;
}

void Model::project_attention(const Layer& layer, int rows) {
  inputs_.reset(rows, {&layer.output});
  pool_.run(rows, [&](int row, int) { inputs_.set_row(row, attended_[row]); });
  add_to_residual(rows, layer.output, inputs_, layer.attention_out_norm);
}

void Model::feed_forward(const Layer& layer, int rows) {
  normalise(rows, layer.mlp_norm, {&layer.gate, &layer.up});
  gated_.reset(rows, {&layer.down});
  const auto activate = weights_.gelu ? kernels_.geglu : kernels_.swiglu;
  pool_.run(output_groups(layer.gate), [&](int group, int) {
    inputs_.multiply(layer.gate, group, gate_[0], gate_.stride());
    inputs_.multiply(layer.up, group, up_[0], up_.stride());
    for (int row = 0; row < rows; ++row) {
      activate(gate_[row] + group * kGroup, up_[row] + group * kGroup, kGroup);
      gated_.set_groups(row, gate_[row], group, 1);
    }
  });
  add_to_residual(rows, layer.down, gated_, layer.mlp_out_norm);
}

void Model::add_to_residual(int rows, const Matrix& matrix, const Inputs& inputs,
                            const Norm& norm) {
  Rows& out = norm.empty() ? residual_ : branch_;
  pool_.run(output_groups(matrix), [&](int group, int) {
    inputs.multiply(matrix, group, out[0], out.stride(), norm.empty());
  });
  if (norm.empty()) return;
  pool_.run(rows, [&](int row, int) {
    kernels_.rms_norm(branch_[row], norm.data(), shape_.hidden, weights_.epsilon, normalised_[row]);
    for (int i = 0; i < shape_.hidden; ++i) residual_[row][i] += normalised_[row][i];
  });
}

}  // namespace forerun
