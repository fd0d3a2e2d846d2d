#include "../simd/neon.h"
#include "table.h"

const forerun::Kernels forerun::kNeonKernels = kernel_table("neon");
