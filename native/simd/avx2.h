// Integer products for AVX2, which has to multiply bytes in pairs and widen the sums.
#pragma once

#include "stepped_inputs.h"
#include "ymm.h"

namespace forerun {
namespace {

FORERUN_INLINE __m256i widened(__m256i pairs) {
  return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

// A group's sixteen products of at most 15 * 127 fit in 16 bits, so they are widened only once.
template <int kRows, Format kFormat>
FORERUN_INLINE void sum_nibbles(const Block& block, const ByteGroup<kFormat>* inputs,
                                __m256i (&sums)[kRows][2]) {
  FORERUN_UNROLL
  for (int step = 0; step < kQuads; ++step) {
    const int quad = quad_at(kFormat, 0, step);
    const __m256i levels[2] = {load_half<kFormat>(block, quad, 0),
                               load_half<kFormat>(block, quad, 1)};
    FORERUN_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const __m256i input = _mm256_set1_epi32(inputs[row].quad(quad));
      FORERUN_UNROLL
      for (int half = 0; half < 2; ++half) {
        const __m256i pairs = _mm256_maddubs_epi16(levels[half], input);
        sums[row][half] = pinned(step ? _mm256_add_epi16(sums[row][half], pairs) : pairs);
      }
    }
  }
  FORERUN_UNROLL
  for (int row = 0; row < kRows; ++row) {
    const __m256i start = _mm256_set1_epi32(inputs[row].start(0));
    for (__m256i& sum : sums[row]) sum = _mm256_add_epi32(widened(sum), start);
  }
}

// Four products of at most 63 * 127 fit, so two quads are widened together.
template <int kPart, int kRows, Format kFormat>
FORERUN_INLINE void sum_up_to_six_bits(const Block& block, const ByteGroup<kFormat>* inputs,
                                       __m256i (&sums)[kRows][2]) {
  FORERUN_UNROLL
  for (int step = 0; step < kQuadsPerPart<kFormat>; step += 2) {
    const int first = quad_at(kFormat, kPart, step), second = quad_at(kFormat, kPart, step + 1);
    const __m256i levels[2][2] = {
        {load_half<kFormat>(block, first, 0), load_half<kFormat>(block, second, 0)},
        {load_half<kFormat>(block, first, 1), load_half<kFormat>(block, second, 1)}};
    FORERUN_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const ByteGroup<kFormat>& input = inputs[row];
      FORERUN_UNROLL
      for (int half = 0; half < 2; ++half) {
        const __m256i pairs = _mm256_add_epi16(
            _mm256_maddubs_epi16(levels[half][0], _mm256_set1_epi32(input.quad(first))),
            _mm256_maddubs_epi16(levels[half][1], _mm256_set1_epi32(input.quad(second))));
        const __m256i before = step ? sums[row][half] : _mm256_set1_epi32(input.start(kPart));
        sums[row][half] = pinned(_mm256_add_epi32(before, widened(pairs)));
      }
    }
  }
}

// Five instructions for 64 products. Moving the weights' signs to a ByteGroup takes eight, and ran
// at 0.64 of this speed on Zen 3.
template <int kPart, int kRows, Format kFormat>
FORERUN_INLINE void dot(const Block& block, const SteppedGroup<kFormat>* inputs,
                        Floats (&dots)[kRows]) {
  __m256i sums[kRows][2];
  FORERUN_UNROLL
  for (int quad = 0; quad < kQuads; quad += 2) {
    const auto levels_of = [&](int which, int half) {
      return pinned(load_half<kFormat>(block, which, half));
    };
    const __m256i levels[2][2] = {{levels_of(quad, 0), levels_of(quad + 1, 0)},
                                  {levels_of(quad, 1), levels_of(quad + 1, 1)}};
    FORERUN_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const SteppedGroup<kFormat>& input = inputs[row];
      const __m256i first = _mm256_set1_epi32(input.quad(quad));
      __m256i fours[2] = {_mm256_maddubs_epi16(levels[0][0], first),
                          pinned(_mm256_maddubs_epi16(levels[1][0], first))};
      const __m256i second = _mm256_set1_epi32(input.quad(quad + 1));
      FORERUN_UNROLL
      for (int half = 0; half < 2; ++half) {
        fours[half] =
            pinned(_mm256_add_epi16(fours[half], _mm256_maddubs_epi16(levels[half][1], second)));
      }
      const __m256i steps = _mm256_set1_epi32(input.step_pair(quad));
      FORERUN_UNROLL
      for (int half = 0; half < 2; ++half) {
        const __m256i before = quad ? sums[row][half] : _mm256_set1_epi32(input.start(kPart));
        sums[row][half] = pinned(_mm256_add_epi32(before, _mm256_madd_epi16(fours[half], steps)));
      }
    }
  }
  to_floats(sums, dots);
}

template <int kPart, int kRows, Format kFormat>
FORERUN_INLINE void dot(const Block& block, const ByteGroup<kFormat>* inputs,
                        Floats (&dots)[kRows]) {
  __m256i sums[kRows][2];
  if constexpr (level_bits(kFormat) == 4) {
    sum_nibbles(block, inputs, sums);
  } else {
    sum_up_to_six_bits<kPart>(block, inputs, sums);
  }
  to_floats(sums, dots);
}

}  // namespace
}  // namespace forerun
