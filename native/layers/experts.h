// A mixture of experts. A pass reads each expert that it needs once, for all rows that chose it.
#pragma once

#include <optional>

#include "gated_mlp.h"
#include "router.h"

namespace forerun {

struct ExpertWeights {
  Matrix router;
  Matrix gate, up, down;  // stacks
  Routing routing;
  Activation activation;
  Norm input_norm;
  Joining joining;
  // An MLP that every row takes. Its `joining` is to the experts' sum.
  std::optional<GatedMlpWeights> shared = {};
  Matrix shared_gate = {};  // the sigmoid of its one output scales that MLP
  // In Gemma 4 the router and the experts each have their own input norm, and their sum has one.
  Norm router_norm = {}, experts_norm = {}, experts_output_norm = {};
};

std::unique_ptr<FeedForward> build(const ExpertWeights& weights, Workspace& work);

}  // namespace forerun
