#include "../simd/avx_vnni.h"
#include "table.h"

const forerun::Kernels forerun::kAvxVnniKernels = kernel_table("avx-vnni");
