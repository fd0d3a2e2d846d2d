// Plain loops that the compiler vectorises. Without fast-math or contraction, a vector body and its
// tail round alike, on every instruction set.
#pragma once

#include "../kernels.h"
#include "../rounding.h"

namespace forerun {
namespace {

// e^x, within 2 ulp. Results under e^-60 become zero, which keeps slow denormals out of later
// products.
FORERUN_INLINE float exponential(float x) {
  const float clamped = x > 88 ? 88 : (x < -61 ? -61 : x);
  const float shifted = __builtin_fmaf(clamped, 1.44269504f, kRoundingShift);
  const float power = shifted - kRoundingShift;
  // ln 2 in two parts, the first with few enough bits that its product is exact.
  const float r =
      __builtin_fmaf(power, 2.12194440e-4f, __builtin_fmaf(power, -0.693359375f, clamped));
  constexpr float kSeries[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  float series = 1.0f / 5040;
  FORERUN_UNROLL
  for (float term : kSeries) series = __builtin_fmaf(series, r, term);
  const float result = series * bits_as<float>((bits_as<uint32_t>(shifted) + 127) << 23);
  return x < -60 ? 0 : result;
}

void rms_norm(const float* __restrict values, const float* __restrict weights, int size,
              float epsilon, float* __restrict out) {
  Floats squares = splat(0);
  for (int i = 0; i < size; i += kLanes) {
    squares = mul_add(load(values + i), load(values + i), squares);
  }
  const float scale = 1 / __builtin_sqrtf(sum_lanes(squares) / float(size) + epsilon);
  for (int i = 0; i < size; ++i) out[i] = values[i] * scale * weights[i];
}

void activate(const Activation& activation, float* __restrict gate, const float* __restrict up,
              int size) {
  const float limit = activation.limit, slope = activation.slope;
  switch (activation.kind) {
    case Activation::Kind::silu:
      for (int i = 0; i < size; ++i) gate[i] = gate[i] / (1 + exponential(-gate[i])) * up[i];
      return;
    case Activation::Kind::gelu:  // its tanh form, since (1 + tanh u) / 2 = 1 / (1 + e^-2u)
      for (int i = 0; i < size; ++i) {
        const float x = gate[i], twice = 1.59576912f * (x + 0.044715f * x * x * x);
        gate[i] = x / (1 + exponential(-twice)) * up[i];
      }
      return;
    case Activation::Kind::sigmoid:
      for (int i = 0; i < size; ++i) gate[i] = up[i] / (1 + exponential(-gate[i]));
      return;
    case Activation::Kind::clamped:
      for (int i = 0; i < size; ++i) {
        const float x = gate[i] > limit ? limit : gate[i];
        const float y = up[i] > limit ? limit : (up[i] < -limit ? -limit : up[i]);
        gate[i] = x / (1 + exponential(-slope * x)) * (y + 1);
      }
  }
}

// cap * tanh(logit / cap)
void soft_cap(float* __restrict logits, int size, float cap) {
  const float twice = 2 / cap;
  for (int i = 0; i < size; ++i) logits[i] = cap * (1 - 2 / (1 + exponential(twice * logits[i])));
}

void apply_rope(float* __restrict head, const float* __restrict cos, const float* __restrict sin,
                int pairs, float scale) {
  for (int i = 0; i < pairs; ++i) {
    const float x = head[i], y = head[i + pairs];
    head[i] = (x * cos[i] - y * sin[i]) * scale;
    head[i + pairs] = (y * cos[i] + x * sin[i]) * scale;
  }
}

}  // namespace
}  // namespace forerun
