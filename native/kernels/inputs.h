// One span of one row of activations, in the form in which each kind of tile reads it.
#pragma once

#include "rotation.h"

namespace forerun {
namespace {

struct alignas(kLineBytes) FloatSpan {
  float values[kSpan];

  void set(const float* from, int groups) {
    std::memcpy(values, from, groups * kGroup * sizeof(float));
  }
};

struct Rounding {
  float scale;
  uint32_t sum;  // the sum of the integers that the scale multiplies
};

// Activations rounded to 8 bits. An input is scale * level.
struct ByteLevels {
  int8_t levels[kSpan];

  // Rounds kCount inputs with one scale, into the levels from `first` on.
  template <int kCount>
  FORERUN_INLINE Rounding round(const float* __restrict from, int first) {
    const float scale = largest_magnitude(from, kCount) / 127;
    const float inverse = scale > 1e-30f ? 1 / scale : 0;
    uint32_t sum = 0;
    for (int i = 0; i < kCount; ++i) {
      const int32_t level = round_to_int(from[i] * inverse);
      levels[first + i] = int8_t(level);
      sum += uint32_t(level);
    }
    return {scale, sum};
  }

  FORERUN_INLINE int32_t value(int input) const { return levels[input]; }
  FORERUN_INLINE uint32_t quad(int group, int index) const {
    return read_unaligned<uint32_t>(levels + size_t(group) * kGroup + index * 4);
  }
};

// Sums the levels whose indices have all the bits of `kMask` set.
template <int kCount, int kMask = 0>
FORERUN_INLINE int sum_of(const int8_t* levels) {
  int16_t sum = 0;
  FORERUN_VECTORISE
  for (int i = 0; i < kCount; ++i) sum += (i & kMask) == kMask ? levels[i] : 0;
  return sum;
}

template <Format kFormat, class Levels>
struct alignas(kLineBytes) NarrowSpan : Levels {
  float scales[kSpanGroups];
  union {
    uint32_t starts[kSpanGroups];  // initial sums that cancel the weights' zero level
    float totals[kSpanGroups];     // sums of the inputs, for the weights' offsets to multiply
  };

  void set(const float* from, int groups) {
    for (int group = 0; group < groups; ++group) {
      const auto [scale, sum] = this->template round<kGroup>(from + group * kGroup, group * kGroup);
      scales[group] = scale;
      if constexpr (has_offsets(kFormat)) {
        totals[group] = scale * float(int32_t(sum));
      } else {
        starts[group] = -zero_level(kFormat) * sum;
      }
    }
  }

  FORERUN_INLINE uint32_t start(int group) const {
    return has_offsets(kFormat) ? 0 : starts[group];
  }
};

template <Format kFormat, class Levels>
struct alignas(kLineBytes) WideSpan : Levels {
  static constexpr bool kHasHalves = scales_per_group(kFormat) == 2;

  float scale;
  // Initial sums that cancel the weights' zero level: one for each half of a group at q6_k, or else
  // one for a span of 8-bit levels.
  uint32_t starts[kHasHalves ? 2 * kSpanGroups : 1];
  int16_t sums[kSpanGroups];  // each group's sum of levels, for weights' offsets; negated at q4

  void set(const float* from, int groups) {
    float whole[kSpan];
    if (kFormat == Format::q8 || groups < kSpanGroups) {
      const int size = groups * kGroup;
      if (kFormat == Format::q8) {
        rotate_span(from, groups, whole);
      } else {
        std::memcpy(whole, from, size * sizeof(float));
      }
      if (size < kSpan) std::memset(whole + size, 0, (kSpan - size) * sizeof(float));
      from = whole;
    }
    const Rounding rounding = this->template round<kSpan>(from, 0);
    scale = rounding.scale;
    starts[0] = -128 * rounding.sum;
    if constexpr (kHasHalves) {
      for (int half = 0; half < 2 * kSpanGroups; ++half) {
        const int8_t* levels = this->levels + half * kGroup / 2;
        const uint32_t all = -zero_level(kFormat) * sum_of<kGroup / 2>(levels);
        // Where levels are multiplied in pairs, each 16-bit sum has a start of its own.
        const uint32_t upper = -zero_level(kFormat) * sum_of<kGroup / 2, 2>(levels);
        starts[half] =
            Sums<1, 1, kFormat>::kAppliesScales ? upper << 16 | ((all - upper) & 0xffff) : all;
      }
    } else if constexpr (kFormat != Format::q8) {
      for (int group = 0; group < kSpanGroups; ++group) {
        sums[group] = int16_t((has_offsets(kFormat) ? 1 : -1) *
                              sum_of<kGroup>(this->levels + group * kGroup));
      }
    }
  }

  FORERUN_INLINE uint32_t part_start(int group, int part) const {
    return kHasHalves ? starts[2 * group + part] : 0;
  }
};

}  // namespace
}  // namespace forerun
