// A quick test of kernels on the machine that is about to use them.
#pragma once

#include "kernels.h"

namespace forerun {

// Whether some small quantised products match the scalar kernels' bit for bit.
bool agrees_with_scalar(const Kernels& kernels);

}  // namespace forerun
