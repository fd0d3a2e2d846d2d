// Include this after one simd/ header, in a file compiled for that instruction set.
#pragma once

#include "attention.h"
#include "delta_rule.h"
#include "elementwise.h"
#include "kv_store.h"
#include "matmul.h"

namespace forerun {
namespace {

constexpr Kernels kernel_table(const char* name, decltype(Kernels::prepare) prepare,
                               decltype(Kernels::multiply) multiply) {
  return {name,       prepare, multiply, rms_norm,    activate,   soft_cap, rotate,
          store_slot, attend,  merge,    index_score, delta_step, read};
}

template <template <Format> class WideInput = ByteGroup>
constexpr Kernels kernel_table(const char* name) {
  return kernel_table(name, prepare<WideInput>, multiply<WideInput>);
}

}  // namespace
}  // namespace forerun
