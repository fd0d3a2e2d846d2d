// The forward pass of a model: the embedding, the layers and the LM head.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "layers/layer.h"

namespace forerun {

// The input projection of a model's own drafter (such as MTP's `eh_proj`). It multiplies each
// token's embedding concatenated with a hidden state.
struct Intake {
  Matrix matrix = {};
  Norm embedding_norm = {}, hidden_state_norm = {};
};

struct Weights {
  Matrix embedding;
  std::vector<LayerWeights> layers;
  Norm final_norm;
  Matrix lm_head;
  float epsilon, embedding_scale;
  bool taps_final_norm = true;  // if false, the last tap is the residual before that norm
  float logit_cap = 0;          // the soft cap on logits; 0 for none
  LayerEmbeddingTables layer_embeddings = {};
  Intake intake = {};
  StreamGateWeights final_gate = {};  // replaces the final norm if there are streams
  // A drafter's q4 copy of `lm_head`, which gives all logits. `lm_head` recomputes the highest.
  Matrix rough_lm_head = {};
};

// The extra inputs and outputs of a pass that serve a draft head.
struct DraftHeadIo {
  // A draft head's input: one hidden state for each row, hidden_state_width() floats apart.
  const float* hidden_states = nullptr;
  // Layers whose input is wanted. An index equal to the number of layers means the last layer's
  // output, which a draft head's own pass computes only for output rows. One more than that means
  // the same before the final norm.
  std::vector<int> taps;
  float* tapped = nullptr;  // [row][tap][padded(hidden)]
  // If not empty, only these groups of logits are computed, and the others are left unwritten.
  std::vector<int> scored_groups = {};
};

class Model {
 public:
  Model(Weights weights, int context, uint8_t* kv_memory, size_t kv_bytes, const Kernels& kernels,
        Pool& pool);
  // A model with no KV of its own. Its segments name the lender's pages and recurrent states.
  Model(Weights weights, const Model& lender, const Kernels& kernels, Pool& pool);

  Limits limits() const { return {weights_.embedding.outputs, context_, pages_, !kv_}; }
  int hidden() const { return work_.hidden; }
  int hidden_state_width() const { return weights_.embedding.inputs; }
  int outputs() const { return weights_.lm_head.outputs; }
  int layers() const { return int(layers_.size()); }

  // Each segment needs a recurrent state of these shapes, unless the list is empty.
  const std::vector<StateShape>& state_shapes() const { return shapes_; }
  // Drops the last `back` tokens committed since the last pass, and applies the other pending ones.
  void settle(RecurrentState& state, int back);

  // Writes padded(outputs) logits for each of the batch's output rows. `between_layers` may throw
  // to abandon the pass, which corrupts only the slots that it was to fill.
  void forward(const Batch& batch, float* logits, const std::function<void()>& between_layers,
               const DraftHeadIo& io = {});

  // Writes every layer's keys and values for a block drafter's context. Each row has a hidden state
  // instead of a token, hidden() floats apart, which all layers read unchanged.
  void store_context(const Batch& batch, const float* hidden_states);

  void move(const std::vector<int>& pages, const std::vector<int>& sources, int first);

 private:
  void build();
  void check_states(const Batch& batch) const;
  void look_up(int row, float* values);
  void embed();
  void embed_with_hidden_states();
  // Returns false if the pass stopped early because nothing wanted depends on the remaining layers.
  bool run_layers(const std::function<void()>& between_layers, const DraftHeadIo& io,
                  bool all_rows);
  void prepare_lm_head();
  void compute_logits(float* logits, const std::vector<int>& scored_groups);
  void compute_logit_group(const Matrix& lm_head, int group, float* logits);
  void build_shortlist(float* logits);
  void tap(const DraftHeadIo& io, int layer, RowBuffer& values) const;

  const Weights weights_;
  const int context_;
  std::optional<KvMemory> kv_;
  const int pages_;
  std::vector<KvLocation> kv_locations_;
  std::vector<StateShape> shapes_;
  Workspace work_;
  RowBuffer *intake_scratch_ = nullptr, *intake_inputs_ = nullptr;  // if there is an intake
  RowBuffer* peaks_ = nullptr;  // the maximum of each group of rough logits
  std::vector<int> shortlist_;  // groups of logits that `lm_head` recomputes
  std::optional<LayerEmbeddings> layer_embeddings_;
  std::optional<StreamGate> final_gate_;
  std::vector<Layer> layers_;
  std::vector<Stateful*> state_owners_;  // by LayerState: the mixers, then any n-gram embeddings
  int last_caching_layer_ = -1;
};

}  // namespace forerun
