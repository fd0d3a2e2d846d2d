#include "../simd/avx512bw.h"
#include "../simd/pair_products.h"
#include "table.h"

const forerun::Kernels forerun::kAvx512BwKernels = kernel_table<SteppedGroup>("avx512bw");
