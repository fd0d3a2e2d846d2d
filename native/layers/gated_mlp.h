// The dense feed-forward: down(activation(gate(x)) * up(x)).
#pragma once

#include <memory>
#include <optional>

#include "dynamic_convolution.h"

namespace forerun {

struct GatedMlpWeights {
  Matrix gate, up, down;
  Norm input_norm;
  ResidualAdd residual_add;
  Activation activation;
  DynamicConvolutionWeights convolution = {};
};

class GatedMlp : public FeedForward {
 public:
  GatedMlp(const GatedMlpWeights& weights, Workspace& work);

  void forward() override;

  // Returns activation(gate(x)) * up(x), where x is the workspace's `inputs`.
  RowBuffer& project_up();

 private:
  const GatedMlpWeights weights_;
  Workspace& work_;
  RowBuffer& gate_;
  std::optional<DynamicConvolution> convolution_;
};

inline std::unique_ptr<FeedForward> build(const GatedMlpWeights& weights, Workspace& work) {
  return std::make_unique<GatedMlp>(weights, work);
}

}  // namespace forerun
