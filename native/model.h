// The forward pass of a Llama-shaped model.
#pragma once

#include <functional>
#include <vector>

#include "batch.h"
#include "buffers.h"
#include "kv_cache.h"
#include "pool.h"

namespace forerun {

struct Layer {
  std::vector<float> attention_norm;
  Matrix query, key, value, output;
  std::vector<float> mlp_norm;
  Matrix gate, up, down;
};

struct Weights {
  Matrix embedding;
  std::vector<Layer> layers;
  std::vector<float> final_norm;
  Matrix head;
  std::vector<float> frequencies;  // of RoPE, one for each pair of a head's dimensions
  float epsilon;
};

// Sizes follow from the weights; the constructor checks that they agree with each other.
struct Shape {
  explicit Shape(const Weights& weights);

  int vocabulary, hidden, intermediate, head_dim, heads, kv_heads;
};

class Model {
 public:
  Model(Weights weights, int context, uint8_t* kv_memory, size_t kv_bytes, const Kernels& kernels,
        Pool& pool);

  Limits limits() const { return {shape_.vocabulary, context_, cache_.pages()}; }

  // Writes padded(vocabulary) logits for each of the batch's output rows. `between_layers` may
  // throw to abandon the pass, which spoils only the slots that it was to fill.
  void forward(const Batch& batch, float* logits, const std::function<void()>& between_layers);

  void move(const std::vector<int>& pages, const std::vector<int>& sources, int first);

 private:
  // Queries first to first + count - 1 of a KV head, numbered row by row.
  struct AttentionTask {
    int kv_head, first, count;
  };

  void begin(const Batch& batch);
  void plan_attention(const Batch& batch);
  void normalise(int rows, const std::vector<float>& weights,
                 std::initializer_list<const Matrix*> readers);
  void project_qkv(const Layer& layer, int rows);
  void fill_cache(int layer, const Batch& batch);
  void attend(int layer, const Batch& batch);
  int keep_output_rows(const Batch& batch);
  void project_attention(const Layer& layer, int rows);
  void feed_forward(const Layer& layer, int rows);
  void add_to_residual(const Matrix& matrix, const Inputs& inputs);

  const Weights weights_;
  const Shape shape_;
  const int context_;
  const KvCache cache_;
  const Kernels& kernels_;
  Pool& pool_;

  Rows residual_, normalised_, queries_, keys_, values_, attended_, gate_, up_, cos_, sin_;
  Inputs inputs_, gated_;
  std::vector<AttentionTask> attention_tasks_;
  std::vector<std::vector<CacheLine>> attention_scratch_;  // one for each thread
};

}  // namespace forerun
