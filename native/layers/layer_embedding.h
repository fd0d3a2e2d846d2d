// Gemma 4's per-layer embeddings: a second embedding of each token, of which every layer uses a
// part.
#pragma once

#include <memory>

#include "sublayers.h"

namespace forerun {

// The weights that make all layers' parts, which are concatenated.
struct LayerEmbeddingTables {
  Matrix table = {};       // by token
  Matrix projection = {};  // applied to the token embedding
  Norm norm = {};          // applied to each part
};

class LayerEmbeddings {
 public:
  LayerEmbeddings(const LayerEmbeddingTables& tables, int vocabulary, Workspace& work);

  // Call while the residual still holds the token embedding.
  void compute();

 private:
  const LayerEmbeddingTables tables_;
  Workspace& work_;
  RowBuffer &parts_, &looked_up_;
};

struct LayerEmbeddingWeights {
  Matrix gate, projection;
  ResidualAdd residual_add;
  int first, total;  // the offset of this layer's part, and the width of all parts
};

std::unique_ptr<FeedForward> build(const LayerEmbeddingWeights& weights, Workspace& work);

}  // namespace forerun
