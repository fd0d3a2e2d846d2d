#include "../simd/avx2.h"
#include "table.h"

const forerun::Kernels forerun::kAvx2Kernels = kernel_table<SteppedLevels>("avx2");
