#include "dynamic_convolution.h"

namespace forerun {

DynamicConvolution::DynamicConvolution(const DynamicConvolutionWeights& weights, Workspace& work)
    : weights_(weights),
      work_(work),
      taps_(int(weights.base.size() / 2 / work.hidden)),
      offsets_(work.buffer("kernel offsets", weights.projection.outputs)),
      convolved_(work.buffer("convolved", work.hidden)) {
  const int groups = weights.projection.outputs / larger(2 * taps_, 1);
  require(groups > 0 && work.hidden % groups == 0 && !work.stream_count &&
              sized(weights.base, size_t(2) * taps_ * work.hidden) &&
              sized(weights.projection, 2 * taps_ * groups, work.hidden),
          "a dynamic convolution has the wrong shape");
}

void DynamicConvolution::normalise(const Norm& norm, Readers readers) {
  work_.normalise(norm, {&weights_.projection});
  work_.project({{weights_.projection, offsets_}});
  work_.inputs.reset(work_.rows, readers);
  work_.pool.run(work_.rows, [&](int row, int) {
    std::fill_n(convolved_[row], work_.hidden, 0.0f);
    add_convolved(0, work_.normalised, row, convolved_[row]);
    work_.inputs.set_row(row, convolved_[row]);
  });
}

void DynamicConvolution::add_to_residual(const Matrix& matrix, RowBuffer& from) {
  work_.prepare(from, {&matrix});
  work_.project({{matrix, work_.branch}});
  work_.pool.run(work_.rows,
                 [&](int row, int) { add_convolved(1, work_.branch, row, work_.residual[row]); });
}

void DynamicConvolution::add_convolved(int side, RowBuffer& from, int row, float* sums) {
  const int hidden = work_.hidden, groups = weights_.projection.outputs / (2 * taps_);
  // A draft block is a chain, all of whose rows are kept to the end. Nothing precedes its anchor.
  const int earlier = smaller(row, work_.batch->rows[work_.origin(row)].node());
  for (int tap = 0; tap < taps_ && tap <= earlier; ++tap) {
    const float* base = &weights_.base[size_t(side * taps_ + tap) * hidden];
    const float *offsets = offsets_[row] + (side * taps_ + tap) * groups, *values = from[row - tap];
    for (int group = 0, size = hidden / groups; group < groups; ++group) {
      for (int i = group * size; i < (group + 1) * size; ++i) {
        sums[i] += (base[i] + offsets[group]) * values[i];
      }
    }
  }
}

}  // namespace forerun
