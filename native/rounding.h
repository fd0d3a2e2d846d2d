// Conversions between number types, all to nearest with ties to even, as the hardware does them.
#pragma once

#include "layout.h"

namespace forerun {

// Adding 1.5 * 2^23 pushes the fraction out of a float and leaves the integer in its low bits.
// Unlike lrintf, compilers vectorise it.
constexpr float kRoundingShift = 12582912.0f;

// Valid for magnitudes under 2^22.
static inline int32_t round_to_int(float value) {
  return int32_t(bits_as<uint32_t>(value + kRoundingShift) - bits_as<uint32_t>(kRoundingShift));
}

static inline float half_to_float(uint16_t half) {
  const uint32_t sign = uint32_t(half & 0x8000) << 16;
  const uint32_t magnitude = half & 0x7fff;
  if (magnitude >= 0x7c00) return bits_as<float>(sign | 0x7f800000 | magnitude << 13);
  if (magnitude >= 0x0400) return bits_as<float>(sign | ((magnitude << 13) + (112u << 23)));
  return bits_as<float>(sign | bits_as<uint32_t>(float(magnitude) * 0x1p-24f));
}

static inline uint16_t float_to_half(float value) {
  const uint32_t sign = bits_as<uint32_t>(value) >> 16 & 0x8000;
  const uint32_t magnitude = bits_as<uint32_t>(value) & 0x7fffffff;
  if (magnitude > 0x7f800000) return uint16_t(sign | 0x7e00);
  if (magnitude >= bits_as<uint32_t>(65520.0f)) return uint16_t(sign | 0x7c00);
  if (magnitude < bits_as<uint32_t>(0x1p-14f)) {
    return uint16_t(sign | uint32_t(round_to_int(bits_as<float>(magnitude) * 0x1p24f)));
  }
  return uint16_t(sign | (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13);
}

static inline float bf16_to_float(uint16_t value) { return bits_as<float>(uint32_t(value) << 16); }

// The float that has this exponent field.
static inline float power_of_two(uint8_t field) { return bits_as<float>(uint32_t(field) << 23); }

// Valid for finite values only.
static inline uint16_t float_to_bf16(float value) {
  const uint32_t bits = bits_as<uint32_t>(value);
  return uint16_t((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// Magnitudes are compared as integers, so that a NaN wins and propagates to later results.
static inline float largest_magnitude(const float* group, int count = kGroup) {
  int32_t largest = 0;
  for (int i = 0; i < count; ++i) {
    largest = larger(largest, bits_as<int32_t>(group[i]) & 0x7fffffff);
  }
  return bits_as<float>(largest);
}

}  // namespace forerun
