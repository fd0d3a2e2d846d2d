// A quick test of kernels on the machine that is about to use them.
#pragma once

#include "kernels.h"

namespace forerun {

// Whether small products of q8 and q4 weights come out as the scalar kernels' do, bit for bit.
bool agrees_with_scalar(const Kernels& kernels);

}  // namespace forerun
