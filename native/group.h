// One output's weights for one group of inputs: the common form of all quantised formats.
#pragma once

#include "rounding.h"

namespace forerun {

struct WeightGroup {
  uint8_t levels[kGroup];  // or indices into the format's table
  uint16_t halves[2];      // f16: for the scale, and for the offset
  int8_t factors[2];       // for the scale, and for the offset or second scale; or an exponent

  bool is_finite() const {
    return (halves[0] & 0x7c00) != 0x7c00 && (halves[1] & 0x7c00) != 0x7c00;
  }

  void to_floats(Format format, float* weights) const {
    const auto factor = [&](int half, int number) {
      if (scaling(format) == Scaling::power) return power_of_two(uint8_t(factors[0]));
      const int small = format == Format::q4 ? (factors[0] & 15) + 1 : factors[number];
      return half_to_float(halves[half]) * (group_factors(format) ? float(small) : 1);
    };
    const float scales[2] = {factor(0, 0), factor(0, scales_per_group(format) - 1)};
    const float offset = has_offsets(format) ? factor(1, 1) : 0;
    const int zero = format == Format::q4 ? uint8_t(factors[0]) >> 4 : zero_level(format);
    for (int i = 0; i < kGroup; ++i) {
      const int level = has_table(format) ? table_of(format).bytes[levels[i]] : levels[i];
      weights[i] = scales[i / (kGroup / 2)] * float(level - zero) + offset;
    }
  }
};

}  // namespace forerun
