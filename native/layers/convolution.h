// A depthwise causal convolution over a node's ancestors.
#pragma once

#include "sublayers.h"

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

  int lookback() const { return (taps_ - 1) * spacing_; }

  // Convolves `count` channels, from `first` on, for a node that is numbered as in
  // TokenHistory::row.
  void apply(TokenHistory& history, const int* parents, int node, int first, int count,
             float* out) const {
    std::fill_n(out, count, 0.0f);
    for (int back = 0; back < taps_; ++back) {
      add_products(history.row(node) + first, &weights_[size_t(back) * channels_ + first], count,
                   out);
      for (int step = 0; step < spacing_; ++step) node = TokenHistory::parent_of(node, parents);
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
