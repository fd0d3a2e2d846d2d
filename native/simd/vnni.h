// VNNI's dot products, over the FORERUN_DOT of whichever register width was included first.
#pragma once

namespace forerun {
namespace {

FORERUN_INLINE IntReg add_byte_products(IntReg sums, IntReg levels, IntReg inputs) {
  FORERUN_DOT(dpbusd, sums, levels, inputs);
  return sums;
}

FORERUN_INLINE IntReg add_pair_products(IntReg sums, IntReg right, uint32_t left) {
  FORERUN_DOT(dpwssd, sums, right, broadcast(left));
  return sums;
}

}  // namespace
}  // namespace forerun

#include "byte_products.h"
