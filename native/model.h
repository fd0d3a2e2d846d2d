// The forward pass of a Llama-shaped model.
#pragma once

#include <functional>
#include <vector>

#include "batch.h"
#include "buffers.h"
#include "kv_cache.h"
#include "pool.h"
#include "weights.h"

namespace forerun {

// What a pass takes and gives for the sake of a head.
struct Hidden {
  // A head reads each row's token together with a state. They lie `hidden` floats apart.
  const float* states = nullptr;
  // Layers whose input is wanted. The number of layers stands for what follows the last, which
  // only output rows have.
  std::vector<int> taps;
  float* tapped = nullptr;  // [row][tap][padded(hidden)]
  // If not empty, only these groups of logits are computed, and the others are left unwritten.
  std::vector<int> scored = {};
};

class Model {
 public:
  Model(Weights weights, int context, uint8_t* kv_memory, size_t kv_bytes, const Kernels& kernels,
        Pool& pool);

  Limits limits() const { return {shape_.vocabulary, context_, cache_.pages()}; }
  const Shape& shape() const { return shape_; }

  // Writes padded(outputs) logits for each of the batch's output rows. `between_layers` may
  // throw to abandon the pass, which spoils only the slots that it was to fill.
  void forward(const Batch& batch, float* logits, const std::function<void()>& between_layers,
               const Hidden& hidden = {});

  void move(const std::vector<int>& pages, const std::vector<int>& sources, int first);

 private:
  // Queries first to first + count - 1 of a KV head, numbered row by row.
  struct AttentionTask {
    int kv_head, first, count;
  };

  void begin(const Batch& batch);
  void plan_attention(const Batch& batch);
  void normalise(int rows, const Norm& weights, std::initializer_list<const Matrix*> readers);
  void join_states(int rows, const float* states);
  void tap(const Hidden& hidden, int layer, int row, const float* values) const;
  void project_qkv(const Layer& layer);
  void finish_head(float* head, const Norm& norm, int rope, int row, float scale);
  void fill_cache(int layer, const Batch& batch);
  void attend(int layer, const Batch& batch);
  int keep_output_rows(const Batch& batch);
  void project_attention(const Layer& layer, int rows);
  void feed_forward(const Layer& layer, int rows);
  void add_to_residual(int rows, const Matrix& matrix, const Inputs& inputs, const Norm& norm);

  const Weights weights_;
  const Shape shape_;
  const int context_;
  const KvCache cache_;
  const Kernels& kernels_;
  Pool& pool_;

  Rows residual_, normalised_, queries_, keys_, values_, attended_, gate_, up_, branch_, joined_;
  Rows cos_, sin_;  // head_dim / 2 for each kind of RoPE
  Inputs inputs_, gated_;
  std::vector<AttentionTask> attention_tasks_;
  std::vector<std::vector<CacheLine>> attention_scratch_;  // one for each thread
};

}  // namespace forerun
