// The Gated DeltaNet: a mixer that keeps one matrix for each head, whatever the sequence's length.
#pragma once

#include <memory>

#include "sublayers.h"

namespace forerun {

struct DeltaNetWeights {
  Matrix query, key, value, gate;
  Matrix rate, decay;  // one output for each value head
  Matrix output;
  Norm input_norm;
  Norm head_norm;  // applied to each value head's output
  Values taps;     // convolution weights for the queries, keys and values
  Values decay_bias, decay_scale;
  int key_heads;
  bool tiled;  // value head j uses key head j % key_heads; if false, neighbours share one
  bool sigmoid_gate = false;  // if false, SiLU
};

inline size_t page_bytes(const DeltaNetWeights&) { return 0; }
std::unique_ptr<Mixer> build(const DeltaNetWeights& weights, const LayerSetup& setup);

}  // namespace forerun
