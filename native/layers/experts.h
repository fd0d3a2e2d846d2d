// A mixture of experts. A pass reads each expert that it needs once, for all rows that chose it.
#pragma once

#include <optional>

#include "gated_mlp.h"
#include "router.h"

namespace forerun {

struct ExpertWeights {
  Matrix router;
  Matrix gate, up, down;  // stacks, with a matrix for each expert
  Routing routing;
  Activation activation;
  Norm input_norm;
  ResidualAdd residual_add;
  // The shared expert, which every row uses. Its `residual_add` applies where it joins the experts'
  // sum.
  std::optional<GatedMlpWeights> shared = {};
  Matrix shared_gate = {};  // the sigmoid of its one output scales the shared expert
  // In Gemma 4 the router and the experts each have their own input norm, and the experts' sum has
  // an output norm.
  Norm router_norm = {}, experts_norm = {}, experts_output_norm = {};
};

std::unique_ptr<FeedForward> build(const ExpertWeights& weights, Workspace& work);

}  // namespace forerun
