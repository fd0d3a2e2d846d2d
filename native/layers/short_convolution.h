// LFM2's mixer: output(c * convolution(b * x)), where b, c and x are the thirds of one product.
#pragma once

#include <memory>

#include "blocks.h"

namespace forerun {

struct ShortConvolutionWeights {
  Matrix input, output;
  Norm input_norm;
  Values taps, bias;
};

inline size_t page_bytes(const ShortConvolutionWeights&) { return 0; }
std::unique_ptr<Mixer> build(const ShortConvolutionWeights& weights, const Site& site);

}  // namespace forerun
