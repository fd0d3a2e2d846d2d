// A causal convolution of each channel by itself, over a node's ancestors.
#pragma once

#include "blocks.h"

namespace forerun {

class Convolution {
 public:
  static constexpr int kMaxTaps = 16;

  // `weights` is [channel][tap], with the newest token's tap last. Taps lie `spacing` tokens apart.
  Convolution(const Values& weights, int channels, int spacing = 1)
      : channels_(channels),
        spacing_(spacing),
        taps_(int(weights.size() / channels)),
        weights_(weights.size()) {
    require(taps_ >= 1 && taps_ <= kMaxTaps && weights.size() % channels == 0,
            "a convolution has 1 to 16 taps for each channel");
    for (size_t i = 0; i < weights.size(); ++i) {
      weights_[(taps_ - 1 - i % taps_) * channels + i / taps_] = weights[i];
    }
  }

  int reach() const { return (taps_ - 1) * spacing_; }

  // Some channels of a node, which is numbered as in the trail.
  void apply(Trail& trail, const int* parents, int node, int first, int count, float* out) const {
    std::fill_n(out, count, 0.0f);
    for (int back = 0; back < taps_; ++back) {
      add_products(trail.row(node) + first, &weights_[size_t(back) * channels_ + first], count,
                   out);
      for (int step = 0; step < spacing_; ++step) node = Trail::before(node, parents);
    }
  }

 private:
  static void add_products(const float* a, const float* b, int count, float* __restrict sums) {
    for (int i = 0; i < count; ++i) sums[i] += a[i] * b[i];
  }

  int channels_, spacing_, taps_;
  Values weights_;  // [tokens back][channel]
};

}  // namespace forerun
