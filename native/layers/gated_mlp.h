// The dense feed-forward: down(activation(gate(x)) * up(x)).
#pragma once

#include <memory>

#include "blocks.h"

namespace forerun {

struct GatedMlpWeights {
  Matrix gate, up, down;
  Norm input_norm;
  Joining joining;
  Activation activation;
};

class GatedMlp : public FeedForward {
 public:
  GatedMlp(const GatedMlpWeights& weights, Workspace& work);

  void forward() override;

  // From the workspace's `inputs` to what `down` reads.
  Rows& widen();

 private:
  const GatedMlpWeights weights_;
  Workspace& work_;
  Rows& gate_;
};

inline std::unique_ptr<FeedForward> build(const GatedMlpWeights& weights, Workspace& work) {
  return std::make_unique<GatedMlp>(weights, work);
}

}  // namespace forerun
