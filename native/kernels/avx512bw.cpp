#include "../simd/avx512bw.h"
#include "table.h"

const forerun::Kernels forerun::kAvx512BwKernels = kernel_table<SteppedLevels>("avx512bw");
