// VNNI's dot products, over the FORERUN_DOT of whichever register width came first.
#pragma once

namespace forerun {
namespace {

FORERUN_INLINE Words add_byte_products(Words sums, Words levels, Words inputs) {
  FORERUN_DOT(dpbusd, sums, levels, inputs);
  return sums;
}

FORERUN_INLINE Words add_pair_products(Words sums, Words right, const int16_t* left) {
  FORERUN_DOT(dpwssd, sums, right, broadcast(read_unaligned<uint32_t>(left)));
  return sums;
}

}  // namespace
}  // namespace forerun

#include "byte_products.h"
