// The Gated DeltaNet: a mixer that keeps one matrix for each head, whatever the text's length.
#pragma once

#include <memory>

#include "blocks.h"

namespace forerun {

struct DeltaNetWeights {
  Matrix query, key, value, gate;
  Matrix rate, decay;  // one output for each value head
  Matrix output;
  Norm input_norm;
  Norm head_norm;  // of each value head's result
  Values taps;     // of the convolution of queries, keys and values
  Values decay_bias, decay_scale;
  int key_heads;
  bool tiled;  // value head j has key head j % key_heads, where otherwise neighbours share one
  bool sigmoid_gate = false;  // or else SiLU
};

inline size_t page_bytes(const DeltaNetWeights&) { return 0; }
std::unique_ptr<Mixer> build(const DeltaNetWeights& weights, const Site& site);

}  // namespace forerun
