#include "../simd/scalar.h"
#include "table.h"

const forerun::Kernels forerun::kScalarKernels = kernel_table("scalar");
const forerun::Kernels forerun::kAvx2TwinKernels = kernel_table<SteppedLevels>("avx2-twin");
