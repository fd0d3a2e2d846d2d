#include "../simd/arm.h"
#include "table.h"

const forerun::Kernels forerun::kNeonKernels = kernel_table("neon");
