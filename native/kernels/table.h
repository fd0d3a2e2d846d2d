// Include this after one simd/ header, in a file compiled for that instruction set.
#pragma once

#include "attention.h"
#include "elementwise.h"
#include "matmul.h"

namespace forerun {
namespace {

constexpr Kernels kernel_table(const char* name, decltype(Kernels::prepare) prepare,
                               decltype(Kernels::multiply) multiply) {
  return {name, prepare, multiply, rms_norm, swiglu, geglu, rotate, store_slot, attend, read};
}

template <class Q8Input = ByteGroup<Format::q8>>
constexpr Kernels kernel_table(const char* name) {
  return kernel_table(name, prepare<Q8Input>, multiply<Q8Input>);
}

}  // namespace
}  // namespace forerun
