#include "../simd/avx2.h"
#include "../simd/pair_products.h"
#include "table.h"

const forerun::Kernels forerun::kAvx2Kernels = kernel_table<SteppedGroup>("avx2");
