#include "short_convolution.h"

#include "convolution.h"

namespace forerun {
namespace {

class ShortConvolution : public Mixer {
 public:
  ShortConvolution(const ShortConvolutionWeights& weights, const LayerSetup& setup)
      : weights_(weights),
        work_(setup.work),
        layer_(setup.layer),
        convolution_(weights.taps, work_.hidden),
        thirds_(work_.buffer("thirds", 3 * work_.hidden)),
        mixed_(work_.buffer("attended", work_.hidden)) {}

  StateShape state_shape() const override { return {work_.hidden, convolution_.lookback()}; }

  void store() override {
    const int size = work_.hidden;
    work_.normalise(weights_.input_norm, {&weights_.input});
    work_.project({{weights_.input, thirds_}});
    for (const Segment& segment : work_.batch->segments) settle(segment.state->layer(layer_));
    work_.pool.run(work_.rows, [&](int row_index, int) {
      const Row& row = work_.batch->rows[row_index];
      float* kept = row.state->layer(layer_).history.row(row.node());
      const float* thirds = thirds_[row_index];
      for (int i = 0; i < size; ++i) kept[i] = thirds[i] * thirds[2 * size + i];
    });
  }

  RowBuffer& mix() override {
    const int size = work_.hidden;
    work_.pool.run(work_.rows, [&](int row_index, int) {
      const Row& row = work_.batch->rows[row_index];
      float* out = mixed_[row_index];
      convolution_.apply(row.state->layer(layer_).history, row.parents, row.node(), 0, size, out);
      if (!weights_.bias.empty()) add_scaled(weights_.bias.data(), 1, size, out);
      for (int i = 0; i < size; ++i) out[i] *= thirds_[row_index][size + i];
    });
    return mixed_;
  }

  void project() override { work_.add_to_residual(weights_.output, mixed_, {}); }

 private:
  const ShortConvolutionWeights weights_;
  Workspace& work_;
  const int layer_;
  const Convolution convolution_;
  RowBuffer &thirds_, &mixed_;
};

}  // namespace

std::unique_ptr<Mixer> build(const ShortConvolutionWeights& weights, const LayerSetup& setup) {
  const int hidden = setup.work.hidden;
  require(setup.kv && sized(weights.input, 3 * hidden, hidden) &&
              sized(weights.output, hidden, hidden) && setup.work.fits_input(weights.input_norm) &&
              absent_or_sized(weights.bias, hidden),
          "a layer's convolution has the wrong shape");
  return std::make_unique<ShortConvolution>(weights, setup);
}

}  // namespace forerun
