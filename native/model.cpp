#include "model.h"

#include <algorithm>
#include <cmath>

#include "pack.h"
#include "require.h"

namespace forerun {
namespace {

// Keeps sums of slots and positions far from overflow.
constexpr int kMaxContext = 1 << 24;

bool sized(const Matrix& matrix, int outputs, int inputs) {
  return matrix.outputs == outputs && matrix.inputs == inputs;
}

}  // namespace

Shape::Shape(const Weights& weights) {
  require(!weights.layers.empty(), "a model needs a layer");
  require(!weights.frequencies.empty(), "a model needs RoPE frequencies");
  vocabulary = weights.embedding.outputs;
  hidden = weights.embedding.inputs;
  intermediate = weights.layers[0].gate.outputs;
  head_dim = 2 * int(weights.frequencies.size());
  heads = weights.layers[0].query.outputs / head_dim;
  kv_heads = weights.layers[0].key.outputs / head_dim;
  require(heads > 0 && kv_heads > 0 && heads % kv_heads == 0,
          "query heads must be a multiple of KV heads");
  require(sized(weights.head, vocabulary, hidden) && weights.final_norm.size() == size_t(hidden),
          "the output weights do not match the embedding");
  for (const Layer& layer : weights.layers) {
    require(layer.attention_norm.size() == size_t(hidden) &&
                sized(layer.query, heads * head_dim, hidden) &&
                sized(layer.key, kv_heads * head_dim, hidden) &&
                sized(layer.value, kv_heads * head_dim, hidden) &&
                sized(layer.output, hidden, heads * head_dim),
            "a layer's attention weights have the wrong shape");
    require(layer.mlp_norm.size() == size_t(hidden) && sized(layer.gate, intermediate, hidden) &&
                sized(layer.up, intermediate, hidden) && sized(layer.down, hidden, intermediate),
            "a layer's MLP weights have the wrong shape");
  }
}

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
      cos_(shape_.head_dim / 2),
      sin_(shape_.head_dim / 2),
      inputs_(kernels),
      gated_(kernels),
      attention_scratch_(pool.threads()) {
  require(context > 0 && context <= kMaxContext, "the context must be from 1 to 16777216");
}

void Model::forward(const Batch& batch, float* logits,
                    const std::function<void()>& between_layers) {
  const auto reservation = pool_.reserve();
  begin(batch);
  int rows = int(batch.rows.size());
  const int layers = int(weights_.layers.size());
  for (int index = 0; index < layers; ++index) {
    const Layer& layer = weights_.layers[index];
    const bool last = index == layers - 1;
    project_qkv(layer, rows);
    fill_cache(index, batch);
    if (last && batch.output_rows.empty()) return;
    attend(index, batch);
    if (last) rows = keep_output_rows(batch);
    project_attention(layer, rows);
    feed_forward(layer, rows);
    between_layers();
  }
  normalise(rows, weights_.final_norm, {&weights_.head});
  pool_.run(output_groups(weights_.head), [&](int group, int) {
    inputs_.multiply(weights_.head, group, logits, padded(shape_.vocabulary));
  });
}

void Model::move(const std::vector<int>& pages, const std::vector<int>& sources, int first) {
  const auto reservation = pool_.reserve();
  cache_.move(pages, sources, first);
}

void Model::begin(const Batch& batch) {
  for (Rows* buffer : {&residual_, &normalised_, &queries_, &keys_, &values_, &attended_, &gate_,
                       &up_, &cos_, &sin_}) {
    buffer->reserve(int(batch.rows.size()));
  }
  plan_attention(batch);
  pool_.run(int(batch.rows.size()), [&](int row, int) {
    std::fill_n(residual_[row], padded(shape_.hidden), 0.0f);
    unpack_row(weights_.embedding, batch.rows[row].token, residual_[row]);
    for (size_t pair = 0; pair < weights_.frequencies.size(); ++pair) {
      const float angle = float(batch.rows[row].position) * weights_.frequencies[pair];
      cos_[row][pair] = std::cos(angle);
      sin_[row][pair] = std::sin(angle);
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

void Model::normalise(int rows, const std::vector<float>& weights,
                      std::initializer_list<const Matrix*> readers) {
  inputs_.reset(rows, readers);
  pool_.run(rows, [&](int row, int) {
    kernels_.rms_norm(residual_[row], weights.data(), shape_.hidden, weights_.epsilon,
                      normalised_[row]);
    inputs_.set_row(row, normalised_[row]);
  });
}

void Model::project_qkv(const Layer& layer, int rows) {
  normalise(rows, layer.attention_norm, {&layer.query, &layer.key, &layer.value});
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

// Split by head, since neighbouring slots of one head share cache lines.
void Model::fill_cache(int layer, const Batch& batch) {
  const int size = shape_.head_dim, group = shape_.heads / shape_.kv_heads;
  const float scale = 1 / std::sqrt(float(size));
  pool_.run(shape_.kv_heads, [&](int kv_head, int) {
    for (int row = 0; row < int(batch.rows.size()); ++row) {
      for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
        kernels_.rotate(queries_[row] + head * size, cos_[row], sin_[row], size / 2, scale);
      }
      float* key = keys_[row] + kv_head * size;
      kernels_.rotate(key, cos_[row], sin_[row], size / 2, 1);
      kernels_.store(cache_.head(layer, kv_head, batch.rows[row].pages), batch.rows[row].slot, key,
                     values_[row] + kv_head * size);
    }
  });
}

void Model::attend(int layer, const Batch& batch) {
  const int group = shape_.heads / shape_.kv_heads;
  pool_.run(int(attention_tasks_.size()), [&](int index, int thread) {
    const AttentionTask& task = attention_tasks_[index];
    Query queries[kMaxQueries];
    for (int i = 0; i < task.count; ++i) {
      const int number = (task.first + i) / group;
      const int column = (task.kv_head * group + (task.first + i) % group) * shape_.head_dim;
      const Row& row = batch.rows[number];
      queries[i] = {queries_[number] + column, attended_[number] + column, row.in_line,
                    int(row.branch.size()), row.branch.data()};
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
  add_to_residual(layer.output, inputs_);
}

void Model::feed_forward(const Layer& layer, int rows) {
  normalise(rows, layer.mlp_norm, {&layer.gate, &layer.up});
  gated_.reset(rows, {&layer.down});
  pool_.run(output_groups(layer.gate), [&](int group, int) {
    inputs_.multiply(layer.gate, group, gate_[0], gate_.stride());
    inputs_.multiply(layer.up, group, up_[0], up_.stride());
    for (int row = 0; row < rows; ++row) {
      kernels_.swiglu(gate_[row] + group * kGroup, up_[row] + group * kGroup, kGroup);
      gated_.set_groups(row, gate_[row], group, 1);
    }
  });
  add_to_residual(layer.down, gated_);
}

void Model::add_to_residual(const Matrix& matrix, const Inputs& inputs) {
  pool_.run(output_groups(matrix), [&](int group, int) {
    inputs.multiply(matrix, group, residual_[0], residual_.stride(), true);
  });
}

}  // namespace forerun
