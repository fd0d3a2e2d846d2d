#include "../simd/avx512.h"
#include "table.h"

const forerun::Kernels forerun::kAvx512Kernels = kernel_table("avx512");
