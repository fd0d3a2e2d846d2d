// The dense feed-forward: down(activation(gate(x)) * up(x)).
#pragma once

#include <memory>

#include "blocks.h"

namespace forerun {

struct GatedMlpWeights {
  Matrix gate, up, down;
  Norm input_norm;
  Norm output_norm;  // before the result joins the residual
  bool gelu;         // or else SiLU
};

std::unique_ptr<FeedForward> build(const GatedMlpWeights& weights, Workspace& work);

}  // namespace forerun
