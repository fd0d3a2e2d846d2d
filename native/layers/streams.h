// Qwen4's residual, which is several parallel streams of the hidden size.
#pragma once

#include "sublayers.h"

namespace forerun {

struct StreamGateWeights {
  Norm norm;  // applied to each stream
  Matrix down, up;
  Matrix inject;  // one output for each stream; absent in the gate before the LM head
};

// The gate through which one sublayer reads and writes the streams. It replaces the input norm.
class StreamGate {
 public:
  StreamGate(const StreamGateWeights& weights, Workspace& work);

  // Mixes the streams into `normalised`, and zeroes the residual for the sublayer's result.
  void read();
  // Adds a share of the sublayer's result to each stream. The residual is then the streams' mean,
  // for a draft head to tap.
  void write();

 private:
  const StreamGateWeights weights_;
  Workspace& work_;
  const Values ones_;
  RowBuffer &normed_, &low_, &gates_, &scores_, &shares_;
};

}  // namespace forerun
