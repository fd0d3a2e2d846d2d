// What Arm's kernels share, four registers to a vector.
// simd/scalar.h says what each one computes.
#pragma once

#include <arm_neon.h>

#include "inputs.h"

namespace forerun {
namespace {

// These follow from there being 32 registers. None has been tuned on an Arm processor.
constexpr int kPrefetchBytes = 2048, kPrefetchLevel = 1;
constexpr int kFloatRows = 3;
constexpr int kAttentionRows = 6;
constexpr int kWideAttentionRows = 2;

struct Floats {
  float32x4_t quarters[4];
};

template <class Quarter>
FORERUN_INLINE Floats each_quarter(Quarter quarter) {
  return {{quarter(0), quarter(1), quarter(2), quarter(3)}};
}

FORERUN_INLINE Floats splat(float value) {
  return each_quarter([&](int) { return vdupq_n_f32(value); });
}
FORERUN_INLINE Floats load(const float* from) {
  return each_quarter([&](int i) { return vld1q_f32(from + 4 * i); });
}
FORERUN_INLINE void store(const Floats& values, float* to) {
  FORERUN_UNROLL
  for (int i = 0; i < 4; ++i) vst1q_f32(to + 4 * i, values.quarters[i]);
}
FORERUN_INLINE Floats add(const Floats& a, const Floats& b) {
  return each_quarter([&](int i) { return vaddq_f32(a.quarters[i], b.quarters[i]); });
}
FORERUN_INLINE Floats mul(const Floats& a, const Floats& b) {
  return each_quarter([&](int i) { return vmulq_f32(a.quarters[i], b.quarters[i]); });
}
FORERUN_INLINE Floats mul_add(const Floats& a, const Floats& b, const Floats& c) {
  return each_quarter(
      [&](int i) { return vfmaq_f32(c.quarters[i], a.quarters[i], b.quarters[i]); });
}

FORERUN_INLINE Floats load_halves(const void* from) {
  const auto* bytes = static_cast<const uint8_t*>(from);
  return each_quarter(
      [&](int i) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(bytes + 8 * i))); });
}
FORERUN_INLINE void store_halves(const Floats& values, uint16_t* to) {
  FORERUN_UNROLL
  for (int i = 0; i < 4; ++i) {
    vst1_u16(to + 4 * i, vreinterpret_u16_f16(vcvt_f16_f32(values.quarters[i])));
  }
}

using Words = uint32_t __attribute__((vector_size(16)));

FORERUN_INLINE Floats load_even_bf16(const uint8_t* pairs) {
  return each_quarter(
      [&](int i) { return bits_as<float32x4_t>(read_unaligned<Words>(pairs + 16 * i) << 16); });
}
FORERUN_INLINE Floats load_odd_bf16(const uint8_t* pairs) {
  return each_quarter([&](int i) {
    return bits_as<float32x4_t>(read_unaligned<Words>(pairs + 16 * i) & 0xffff0000);
  });
}
FORERUN_INLINE Floats load_int8(const uint8_t* from) {
  return each_quarter([&](int i) {
    const int16x8_t eight = vmovl_s8(vreinterpret_s8_u8(vld1_u8(from + i / 2 * 8)));
    return vcvtq_f32_s32(vmovl_s16(i % 2 ? vget_high_s16(eight) : vget_low_s16(eight)));
  });
}
FORERUN_INLINE Floats load_powers(const uint8_t* exponents) {
  return each_quarter([&](int i) {
    const uint16x8_t eight = vmovl_u8(vld1_u8(exponents + i / 2 * 8));
    const uint32x4_t fields = vmovl_u16(i % 2 ? vget_high_u16(eight) : vget_low_u16(eight));
    return vreinterpretq_f32_u32(vshlq_n_u32(fields, 23));
  });
}

template <>
struct LookUp<16> {
  static FORERUN_INLINE Words apply(const Levels& table, Words places) {
    return bits_as<Words>(vqtbl1q_u8(vld1q_u8(table.bytes), bits_as<uint8x16_t>(places)));
  }
};

// Arm's products take signed weights. Narrow levels pass as they are; whole bytes shed their zero
// level.
template <Format kFormat>
FORERUN_INLINE int8x16_t signed_levels(const Block& block, int quad, int quarter) {
  const Words stored = load_levels<kFormat, Words>(block, quad, 4 * quarter);
  return bits_as<int8x16_t>(stored ^ (level_bits(kFormat) == 8 ? 0x80808080u : 0u));
}

template <Format kFormat>
FORERUN_INLINE int32_t signed_start(const ByteGroup<kFormat>& input, int part) {
  return level_bits(kFormat) == 8 ? 0 : input.start(part);
}

// With sdot, which multiplies four weights of each of four outputs.
template <int kPart, int kRows, Format kFormat>
FORERUN_INLINE void dot_singly(const Block& block, const ByteGroup<kFormat>* inputs, Floats* dots) {
  int32x4_t sums[kRows][4];
  FORERUN_UNROLL
  for (int i = 0; i < kRows * 4; ++i) {
    sums[i / 4][i % 4] = vdupq_n_s32(signed_start(inputs[i / 4], kPart));
  }
  FORERUN_UNROLL
  for (int step = 0; step < kQuadsPerPart<kFormat>; ++step) {
    const int quad = quad_at(kFormat, kPart, step);
    FORERUN_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int8x16_t levels = signed_levels<kFormat>(block, quad, i);
      FORERUN_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const int8x16_t input = vreinterpretq_s8_s32(vdupq_n_s32(inputs[row].quad(quad)));
        sums[row][i] = vdotq_s32(sums[row][i], levels, input);
      }
    }
  }
  FORERUN_UNROLL
  for (int row = 0; row < kRows; ++row) {
    dots[row] = each_quarter([&](int i) { return vcvtq_f32_s32(sums[row][i]); });
  }
}

}  // namespace
}  // namespace forerun
