// Integer products for Arm's NEON with dot products.
#pragma once

#include "arm.h"

namespace forerun {
namespace {

// These follow from there being 32 registers.
constexpr int kQ8Rows = 5;
constexpr int kNarrowRows = 5;

template <int kPart, int kRows, Format kFormat>
FORERUN_INLINE void dot(const Block& block, const ByteGroup<kFormat>* inputs,
                        Floats (&dots)[kRows]) {
  dot_singly<kPart, kRows>(block, inputs, dots);
}

}  // namespace
}  // namespace forerun
