#include "../simd/i8mm.h"
#include "table.h"

const forerun::Kernels forerun::kI8mmKernels = kernel_table("i8mm");
