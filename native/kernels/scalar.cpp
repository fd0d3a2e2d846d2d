#include "../simd/scalar.h"
#include "table.h"

const forerun::Kernels forerun::kScalarKernels = kernel_table("scalar");
