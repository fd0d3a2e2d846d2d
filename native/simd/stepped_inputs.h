// Activations for 8-bit levels without VNNI, where products of bytes overflow unless the inputs
// are tame.
#pragma once

#include "inputs.h"

namespace forerun {
namespace {

// An input is scale * step * level. Each four inputs whose products share a 16-bit sum have a step
// of their own, so small that neither their positive nor their negative levels add up to more than
// 128. Weights reach 255, so that sum cannot overflow. Widening it is a multiplication anyway,
// which applies the step for free.
//
// An outlier thus coarsens three neighbours, where in a ByteGroup it coarsens 31.
template <Format kFormat>
struct SteppedGroup {
  static constexpr Format kWeights = kFormat;
  static constexpr int kSets = kGroup / 4;
  // Eight sums of at most 255 * 128 times this fit in 32 bits.
  static constexpr int kLargestStep = 4096;
  // Rounding adds up to a half to each of four levels, and takes up to a thousandth off a step.
  static constexpr float kRoom = 126.3f;

  int8_t levels[kGroup];
  int16_t steps[kSets];
  float scale;
  int32_t first_sum;  // a product with stored levels comes out right if it starts from here

  // A set is the same half of two neighbouring quads.
  static constexpr int set_of(int input) { return input / 8 * 2 + input / 2 % 2; }

  // The finest step that fits, of those that hold the largest value exactly. That leaves a quarter
  // of the inputs with next to no error.
  static FORERUN_INLINE float ideal_step(float a, float b, float c, float d) {
    const auto size = [](float value) { return __builtin_fabsf(value); };
    const auto most = [](float x, float y) { return x > y ? x : y; };
    const float peak = most(most(size(a), size(b)), most(size(c), size(d)));
    const float one_sign =
        ((size(a) + size(b)) + (size(c) + size(d)) + size((a + b) + (c + d))) / 2;
    const float level = float(round_to_int(peak / one_sign * kRoom - 0.5f));
    return one_sign > 0 ? peak / level : one_sign;  // a NaN stays visible
  }

  void set(const float* __restrict from) {
    float fours[4][kSets], ideals[kSets];
    FORERUN_UNROLL
    for (int i = 0; i < kGroup; ++i) fours[i % 8 / 4 * 2 + i % 2][set_of(i)] = from[i];
    FORERUN_VECTORISE
    for (int set = 0; set < kSets; ++set) {
      ideals[set] = ideal_step(fours[0][set], fours[1][set], fours[2][set], fours[3][set]);
    }
    scale = largest_magnitude(ideals, kSets) / kLargestStep;
    const float inverse = scale > 1e-30f ? 1 / scale : 0;
    float whole_steps[kSets], step_of[kGroup];
    FORERUN_VECTORISE
    for (int set = 0; set < kSets; ++set) {
      steps[set] = int16_t(larger(round_to_int(ideals[set] * inverse + 0.499f), 1));
      whole_steps[set] = steps[set];
    }
    FORERUN_UNROLL
    for (int i = 0; i < kGroup; ++i) step_of[i] = whole_steps[set_of(i)];
    uint32_t sum = 0;
    FORERUN_VECTORISE
    for (int i = 0; i < kGroup; ++i) {
      const int32_t level = round_to_int(from[i] * inverse / step_of[i]);
      levels[i] = int8_t(level);
      sum += uint32_t(level) * uint32_t(round_to_int(step_of[i]));
    }
    first_sum = int32_t(-zero_level(kFormat) * sum);
  }

  FORERUN_INLINE int32_t start(int) const { return first_sum; }
  FORERUN_INLINE int32_t value(int input) const { return levels[input] * steps[set_of(input)]; }
  FORERUN_INLINE int32_t quad(int index) const {
    return read_unaligned<int32_t>(levels + index * 4);
  }
  // Of quads `first` and `first + 1`.
  FORERUN_INLINE int32_t step_pair(int first) const {
    return read_unaligned<int32_t>(steps + first);
  }
};

}  // namespace
}  // namespace forerun
