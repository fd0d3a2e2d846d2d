// Qwen4's residual, which is several streams side by side.
#pragma once

#include "blocks.h"

namespace forerun {

struct StreamGateWeights {
  Norm norm;  // of each stream
  Matrix down, up;
  Matrix inject;  // one output for each stream; absent in the gate before the output matrix
};

// What stands around one block, in place of its input norm.
class StreamGate {
 public:
  StreamGate(const StreamGateWeights& weights, Workspace& work);

  // Mixes the streams into `normalised`, and empties the residual for the block's result.
  void read();
  // Gives each stream its share of that result. The residual is then their mean, for a head to tap.
  void write();

 private:
  const StreamGateWeights weights_;
  Workspace& work_;
  const Values ones_;
  Rows &normed_, &low_, &gates_, &scores_, &shares_;
};

}  // namespace forerun
