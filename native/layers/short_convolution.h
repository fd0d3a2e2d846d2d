// LFM2's mixer: output(c * convolution(b * x)), where b, c and x are the thirds of one projection.
#pragma once

#include <memory>

#include "sublayers.h"

namespace forerun {

struct ShortConvolutionWeights {
  Matrix input, output;
  Norm input_norm;
  Values taps, bias;
};

inline size_t page_bytes(const ShortConvolutionWeights&) { return 0; }
std::unique_ptr<Mixer> build(const ShortConvolutionWeights& weights, const LayerSetup& setup);

}  // namespace forerun
