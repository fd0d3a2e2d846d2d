// Activations for 8-bit weights without VNNI, rounded so that the 16-bit sums of byte products
// cannot overflow.
#pragma once

#include "inputs.h"

namespace forerun {
namespace {

// An input is scale * step * level. Each set of four inputs whose products share a 16-bit sum has
// its own step, chosen so that neither its positive nor its negative levels add up to more than
// 128. Weights reach 255, so that sum cannot overflow. Widening it is a multiplication anyway,
// which applies the step for free.
//
// An outlier thus coarsens three neighbours, where in ByteLevels it coarsens all that share its
// scale.
struct SteppedLevels : ByteLevels {
  // Rounding adds up to a half to each of four levels, and takes up to a thousandth off a step.
  static constexpr float kMaxLevelSum = 126.3f;

  int16_t steps[kSpan / 4];

  // A set is the same half of two neighbouring quads.
  static constexpr int set_of(int input) { return input / 8 * 2 + input / 2 % 2; }

  // The finest step that fits and also represents the largest value exactly. That leaves a quarter
  // of the inputs with next to no error.
  static FORERUN_INLINE float ideal_step(float a, float b, float c, float d) {
    const auto size = [](float value) { return __builtin_fabsf(value); };
    const auto maximum = [](float x, float y) { return x > y ? x : y; };
    const float peak = maximum(maximum(size(a), size(b)), maximum(size(c), size(d)));
    const float one_sign =
        ((size(a) + size(b)) + (size(c) + size(d)) + size((a + b) + (c + d))) / 2;
    const float level = float(round_to_int(peak / one_sign * kMaxLevelSum - 0.5f));
    return one_sign > 0 ? peak / level : one_sign;  // a NaN stays visible
  }

  template <int kCount>
  FORERUN_INLINE Rounding round(const float* __restrict from, int first) {
    constexpr int kSets = kCount / 4;
    // A set adds at most 128 * 256 times its step, and all sets' sum has to fit in 32 bits.
    constexpr int kMaxStep = smaller(4096, 64000 / kSets);
    // Each loop covers all inputs. Group by group, clang's code took 1.7 times as long on Zen 5.
    float by_set[kCount], ideals[kSets], whole_steps[kSets], step_of[kCount];
    for (int at = 0; at < kCount; at += 8) {
      FORERUN_UNROLL
      for (int i = 0; i < 8; ++i) by_set[at + set_of(i) * 4 + i / 4 * 2 + i % 2] = from[at + i];
    }
    FORERUN_VECTORISE
    for (int set = 0; set < kSets; ++set) {
      const float* four = by_set + set * 4;
      ideals[set] = ideal_step(four[0], four[1], four[2], four[3]);
    }
    const float scale = largest_magnitude(ideals, kSets) / kMaxStep;
    const float inverse = scale > 1e-30f ? 1 / scale : 0;
    FORERUN_VECTORISE
    for (int set = 0; set < kSets; ++set) {
      const int16_t step = int16_t(larger(round_to_int(ideals[set] * inverse + 0.499f), 1));
      whole_steps[set] = steps[first / 4 + set] = step;
    }
    for (int at = 0; at < kCount; at += kGroup) {
      FORERUN_UNROLL
      for (int i = 0; i < kGroup; ++i) step_of[at + i] = whole_steps[at / 4 + set_of(i)];
    }
    uint32_t sum = 0;
    FORERUN_VECTORISE
    for (int i = 0; i < kCount; ++i) {
      const int32_t level = round_to_int(from[i] * inverse / step_of[i]);
      levels[first + i] = int8_t(level);
      sum += uint32_t(level) * uint32_t(round_to_int(step_of[i]));
    }
    return {scale, sum};
  }

  FORERUN_INLINE int32_t value(int input) const { return levels[input] * steps[set_of(input)]; }
  // The two steps of quads `first` and `first + 1`.
  FORERUN_INLINE uint32_t step_pair(int group, int first) const {
    return read_unaligned<uint32_t>(steps + size_t(group) * kQuads + first);
  }
};

}  // namespace
}  // namespace forerun
