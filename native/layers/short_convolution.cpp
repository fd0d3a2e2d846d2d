#include "short_convolution.h"

#include "convolution.h"

namespace forerun {
namespace {

class ShortConvolution : public Mixer {
 public:
  ShortConvolution(const ShortConvolutionWeights& weights, const Site& site)
      : weights_(weights),
        work_(site.work),
        layer_(site.layer),
        convolution_(weights.taps, work_.hidden),
        thirds_(work_.buffer("thirds", 3 * work_.hidden)),
        mixed_(work_.buffer("attended", work_.hidden)) {}

  StateShape state_shape() const override { return {work_.hidden, convolution_.reach()}; }

  void store() override {
    const int size = work_.hidden;
    work_.normalise(weights_.input_norm, {&weights_.input});
    work_.project({{weights_.input, thirds_}});
    for (const Segment& segment : work_.batch->segments) settle(segment.state->layer(layer_));
    work_.pool.run(work_.rows, [&](int number, int) {
      const Row& row = work_.batch->rows[number];
      float* kept = row.state->layer(layer_).trail.row(row.node());
      const float* thirds = thirds_[number];
      for (int i = 0; i < size; ++i) kept[i] = thirds[i] * thirds[2 * size + i];
    });
  }

  Rows& mix() override {
    const int size = work_.hidden;
    work_.pool.run(work_.rows, [&](int number, int) {
      const Row& row = work_.batch->rows[number];
      float* out = mixed_[number];
      convolution_.apply(row.state->layer(layer_).trail, row.parents, row.node(), 0, size, out);
      if (!weights_.bias.empty()) add_scaled(weights_.bias.data(), 1, size, out);
      for (int i = 0; i < size; ++i) out[i] *= thirds_[number][size + i];
    });
    return mixed_;
  }

  void project() override { work_.add_to_residual(weights_.output, mixed_, {}); }

 private:
  const ShortConvolutionWeights weights_;
  Workspace& work_;
  const int layer_;
  const Convolution convolution_;
  Rows &thirds_, &mixed_;
};

}  // namespace

std::unique_ptr<Mixer> build(const ShortConvolutionWeights& weights, const Site& site) {
  const int hidden = site.work.hidden;
  require(site.kv && sized(weights.input, 3 * hidden, hidden) &&
              sized(weights.output, hidden, hidden) && site.work.fits_input(weights.input_norm) &&
              absent_or_sized(weights.bias, hidden),
          "a layer's convolution has the wrong shape");
  return std::make_unique<ShortConvolution>(weights, site);
}

}  // namespace forerun
