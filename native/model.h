// The forward pass of a model: the embedding, each layer's two blocks, and the output matrix.
#pragma once

#include <functional>
#include <vector>

#include "layers/layer.h"

namespace forerun {

struct Weights {
  Matrix embedding;
  std::vector<LayerWeights> layers;
  Norm final_norm;
  Matrix head;
  float epsilon, embedding_scale;
  bool taps_final_norm = true;  // or else the last tap is the residual before that norm
};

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

  Limits limits() const { return {weights_.embedding.outputs, context_, kv_.pages()}; }
  int hidden() const { return work_.hidden; }
  int outputs() const { return weights_.head.outputs; }
  int layers() const { return int(layers_.size()); }

  // Writes padded(outputs) logits for each of the batch's output rows. `between_layers` may
  // throw to abandon the pass, which spoils only the slots that it was to fill.
  void forward(const Batch& batch, float* logits, const std::function<void()>& between_layers,
               const Hidden& hidden = {});

  // Writes every layer's keys and values of a block drafter's context. Each row has a state in
  // place of its token, `hidden` floats apart, which all layers read as it is.
  void store_context(const Batch& batch, const float* states);

  void move(const std::vector<int>& pages, const std::vector<int>& sources, int first);

 private:
  void embed();
  void tap(const Hidden& hidden, int layer, int row, const float* values) const;

  const Weights weights_;
  const int context_;
  KvMemory kv_;
  Workspace work_;
  std::vector<Layer> layers_;
};

}  // namespace forerun
