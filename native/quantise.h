// Rounds one output's weights for one span to a quantised format.
#pragma once

#include <algorithm>
#include <cmath>

#include "group.h"
#include "hadamard.h"

namespace forerun {
namespace {

// Below 8 bits the largest weight takes the lowest level, whatever its sign, so no level is wasted.
void quantise_narrow(Format format, const float* weights, WeightGroup& group) {
  const float magnitude = largest_magnitude(weights);
  const bool positive = std::find(weights, weights + kGroup, magnitude) != weights + kGroup;
  const int zero = zero_level(format);
  const float scale =
      bits(format) == 8 ? magnitude / 127 : (positive ? magnitude : -magnitude) / float(-zero);
  const float inverse = std::fabs(scale) > 1e-30f ? 1 / scale : 0;
  group.halves[0] = float_to_half(scale);
  for (int i = 0; i < kGroup; ++i) {
    group.levels[i] = uint8_t(smaller(round_to_int(weights[i] * inverse), zero - 1) + zero);
  }
}

// Divides a span by a scale that leaves no weight beyond `limit`, and returns that scale as f16.
uint16_t divide_by_scale(float* span, float limit) {
  const float min_scale = largest_magnitude(span, kSpan) / limit;
  uint16_t scale = float_to_half(min_scale);
  scale += half_to_float(scale) < min_scale;
  const float inverse = scale ? 1 / half_to_float(scale) : 0;
  for (int i = 0; i < kSpan; ++i) span[i] *= inverse;
  return scale;
}

// Sums term(i) over a group, in an order that vectorises.
template <class Term>
float sum_over_group(Term term) {
  float sums[4] = {};
  for (int i = 0; i < kGroup; i += 4) {
    for (int lane = 0; lane < 4; ++lane) sums[lane] += term(i + lane);
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// Tries the scales around the one that just covers the weights. Errors count for more in large
// weights. Each level times its scale must fit a signed byte, because the kernels unpack it to one.
void quantise_q4(const float* weights, WeightGroup& group) {
  float lowest = 0, highest = 0;
  for (int i = 0; i < kGroup; ++i) {
    lowest = std::min(lowest, weights[i]);
    highest = std::max(highest, weights[i]);
  }
  const float typical =
      std::sqrt(sum_over_group([&](int i) { return weights[i] * weights[i]; }) / kGroup);
  const int min_scale = std::clamp(int((highest - lowest) / 15.5f), 1, kMaxQ4Scale - 2);
  float best = INFINITY;
  for (int scale = min_scale; scale <= min_scale + 2; ++scale) {
    const float inverse = 1 / float(scale);
    const int zero = std::clamp(round_to_int(7.5f - (highest + lowest) / 2 * inverse), 0, 15);
    const float bottom = -float(smaller(zero, 128 / scale));
    const float top = float(smaller(15 - zero, 127 / scale));
    float levels[kGroup];
    for (int i = 0; i < kGroup; ++i) {
      const float level = std::min(std::max(weights[i] * inverse, bottom), top);
      levels[i] = level + kRoundingShift - kRoundingShift;
    }
    const float error = sum_over_group([&](int i) {
      const float miss = levels[i] * float(scale) - weights[i];
      return miss * miss * (std::fabs(weights[i]) + typical);
    });
    if (error >= best) continue;
    best = error;
    group.factors[0] = int8_t(zero << 4 | (scale - 1));
    for (int i = 0; i < kGroup; ++i) group.levels[i] = uint8_t(int(levels[i]) + zero);
  }
}

// Quantises `count` groups. `span` must be finite and zero beyond them, and is overwritten.
void quantise(Format format, float* span, int count, WeightGroup* groups) {
  if (format == Format::q8) rotate_weights(span, count);
  // At q4 the largest weight is eight levels of 15 from zero, and so is held exactly.
  const uint16_t scale = is_wide(format) ? divide_by_scale(span, bits(format) == 8 ? 127 : 120) : 0;
  for (WeightGroup* group = groups; group < groups + count; ++group, span += kGroup) {
    group->halves[0] = scale;
    if (!group->is_finite()) return;
    if (format == Format::q8) {
      for (int i = 0; i < kGroup; ++i) group->levels[i] = uint8_t(round_to_int(span[i]) + 128);
    } else if (format == Format::q4) {
      quantise_q4(span, *group);
    } else {
      quantise_narrow(format, span, *group);
    }
  }
}

}  // namespace
}  // namespace forerun
