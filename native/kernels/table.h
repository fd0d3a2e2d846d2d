// Builds a kernel table. Include this after one simd/ header, in a file built for that instruction
// set.
#pragma once

#include "attention.h"
#include "delta_rule.h"
#include "elementwise.h"
#include "kv_store.h"
#include "matmul.h"
#include "stepped_levels.h"

namespace forerun {
namespace {

// `ByteInputs` is the form of the activations for 8-bit weights.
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
          apply_rope,
          store_slot,
          attend,
          merge,
          index_score,
          delta_step,
          read};
}

}  // namespace
}  // namespace forerun
