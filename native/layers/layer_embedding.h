// Gemma 4's second embedding of each token, of which every layer takes in a part.
#pragma once

#include <memory>

#include "blocks.h"

namespace forerun {

// All layers' parts lie side by side.
struct LayerEmbeddingTables {
  Matrix table = {};       // by token
  Matrix projection = {};  // of the first embedding
  Norm norm = {};          // of one part
};

class LayerEmbeddings {
 public:
  LayerEmbeddings(const LayerEmbeddingTables& tables, int vocabulary, Workspace& work);

  // While the residual is still the first embedding.
  void compute();

 private:
  const LayerEmbeddingTables tables_;
  Workspace& work_;
  Rows &parts_, &looked_up_;
};

struct LayerEmbeddingWeights {
  Matrix gate, projection;
  Joining joining;
  int first, total;  // where its part begins, and the width of all
};

std::unique_ptr<FeedForward> build(const LayerEmbeddingWeights& weights, Workspace& work);

}  // namespace forerun
