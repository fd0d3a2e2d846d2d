// Include this after one simd/ header, in a file compiled for that instruction set.
#pragma once

#include "attention.h"
#include "elementwise.h"
#include "matmul.h"

namespace forerun {
namespace {

template <class Q8Input = ByteGroup<Format::q8>>
constexpr Kernels kernel_table(const char* name) {
  return {name,  prepare<Q8Input>, multiply<Q8Input>, rms_norm, swiglu,
          geglu, rotate,           store_slot,        attend,   read};
}

}  // namespace
}  // namespace forerun
