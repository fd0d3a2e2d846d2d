// Include this after one simd/ header, in a file compiled for that instruction set.
#pragma once

#include "attention.h"
#include "delta_rule.h"
#include "elementwise.h"
#include "kv_store.h"
#include "matmul.h"
#include "stepped_levels.h"

namespace forerun {
namespace {

// `ByteInputs` is the form of the inputs of 8-bit levels.
template <class ByteInputs = ByteLevels>
constexpr Kernels kernel_table(
    const char* name, decltype(Kernels::multiply) products = multiply<add_any_band<ByteInputs>>) {
  return {name,
          span_bytes<ByteInputs>,
          prepare<ByteInputs>,
          products,
          rms_norm,
          activate,
          soft_cap,
          rotate,
          store_slot,
          attend,
          merge,
          index_score,
          delta_step,
          read};
}

}  // namespace
}  // namespace forerun
