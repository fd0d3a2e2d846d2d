// The forward pass of a model: the embedding, each layer's blocks, and the output matrix.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "layers/layer.h"

namespace forerun {

// A model's own drafter begins with a product of each embedding and a state, side by side.
struct Intake {
  Matrix matrix = {};
  Norm embedding_norm = {}, state_norm = {};
};

struct Weights {
  Matrix embedding;
  std::vector<LayerWeights> layers;
  Norm final_norm;
  Matrix head;
  float epsilon, embedding_scale;
  bool taps_final_norm = true;  // or else the last tap is the residual before that norm
  float logit_cap = 0;          // if the logits are squeezed toward one
  LayerEmbeddingTables layer_embeddings = {};
  Intake intake = {};
  StreamGateWeights final_gate = {};  // if there are streams, in place of the final norm
  // A drafter's smaller copy of `head`. It gives all logits, and `head` then only the highest.
  Matrix rough_head = {};
};

// What a pass takes and gives for the sake of a head.
struct Hidden {
  // A head reads each row's token together with a state. They lie `state_width` floats apart.
  const float* states = nullptr;
  // Layers whose input is wanted. The number of layers stands for what follows the last. In a
  // head's own pass, only output rows have that.
  std::vector<int> taps;
  float* tapped = nullptr;  // [row][tap][padded(hidden)]
  // If not empty, only these groups of logits are computed, and the others are left unwritten.
  std::vector<int> scored = {};
};

class Model {
 public:
  Model(Weights weights, int context, uint8_t* kv_memory, size_t kv_bytes, const Kernels& kernels,
        Pool& pool);
  // One with no KV of its own. Its segments have the pages and the states of the lender's.
  Model(Weights weights, const Model& lender, const Kernels& kernels, Pool& pool);

  Limits limits() const { return {weights_.embedding.outputs, context_, pages_, !kv_}; }
  int hidden() const { return work_.hidden; }
  int state_width() const { return weights_.embedding.inputs; }
  int outputs() const { return weights_.head.outputs; }
  int layers() const { return int(layers_.size()); }

  // Each segment needs a state of these shapes, unless there are none.
  const std::vector<StateShape>& state_shapes() const { return shapes_; }
  // Takes a state back by so many of the tokens since its last pass, and has it take in the rest.
  void settle(State& state, int back);

  // Writes padded(outputs) logits for each of the batch's output rows. `between_layers` may
  // throw to abandon the pass, which spoils only the slots that it was to fill.
  void forward(const Batch& batch, float* logits, const std::function<void()>& between_layers,
               const Hidden& hidden = {});

  // Writes every layer's keys and values of a block drafter's context. Each row has a state in
  // place of its token, `hidden` floats apart, which all layers read as it is.
  void store_context(const Batch& batch, const float* states);

  void move(const std::vector<int>& pages, const std::vector<int>& sources, int first);

 private:
  void build();
  void check_states(const Batch& batch) const;
  void look_up(int row, float* values);
  void embed();
  void take_in();
  // Returns false if it has stopped early, as nothing more was wanted.
  bool run_layers(const std::function<void()>& between_layers, const Hidden& hidden, bool all_rows);
  void prepare_head();
  void score(float* logits, const std::vector<int>& scored);
  void score_group(const Matrix& head, int group, float* logits);
  void score_roughly(float* logits);
  void tap(const Hidden& hidden, int layer, Rows& values) const;

  const Weights weights_;
  const int context_;
  std::optional<KvMemory> kv_;
  const int pages_;
  std::vector<KvPlace> places_;
  std::vector<StateShape> shapes_;
  Workspace work_;
  Rows *halves_ = nullptr, *taken_in_ = nullptr;  // if there is an intake
  Rows* peaks_ = nullptr;                         // of each group of rough logits
  std::vector<int> shortlist_;                    // of groups
  std::optional<LayerEmbeddings> layer_embeddings_;
  std::optional<StreamGate> final_gate_;
  std::vector<Layer> layers_;
  std::vector<Stateful*> keepers_;  // of each part of a state: the mixers, and then any others
  int last_to_remember_ = -1;
};

}  // namespace forerun
