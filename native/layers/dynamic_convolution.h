// DFlash 2's convolutions along a draft block: one before a sublayer, and one after it.
#pragma once

#include "sublayers.h"

namespace forerun {

// A kernel is `base` plus an offset that each row computes for each group of channels.
struct DynamicConvolutionWeights {
  Matrix projection = {};  // gives the offsets, as [before, after][tap][group]. Absent if unused
  Values base = {};        // [before, after][tap][hidden]
};

class DynamicConvolution {
 public:
  DynamicConvolution(const DynamicConvolutionWeights& weights, Workspace& work);

  // These replace the workspace's steps of the same names.
  void normalise(const Norm& norm, Readers readers);
  void add_to_residual(const Matrix& matrix, RowBuffer& from);

 private:
  // Adds one row of the convolution of `from` to `sums`.
  void add_convolved(int side, RowBuffer& from, int row, float* sums);

  const DynamicConvolutionWeights weights_;
  Workspace& work_;
  const int taps_;
  RowBuffer &offsets_, &convolved_;
};

}  // namespace forerun
