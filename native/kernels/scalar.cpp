#include "../simd/scalar.h"
#include "../simd/stepped_inputs.h"
#include "table.h"

const forerun::Kernels forerun::kScalarKernels = kernel_table("scalar");
const forerun::Kernels forerun::kAvx2TwinKernels = kernel_table<SteppedGroup>("avx2-twin");
