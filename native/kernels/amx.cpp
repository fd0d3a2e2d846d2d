// AVX-512's kernels, but with products whose integer sums come from AMX if there are many rows.
// The sums are exact, and vector code scales them in the usual order, so the bits are the same.
#include "../simd/avx512.h"
#include "amx_narrow.h"
#include "amx_wide.h"
#include "table.h"

namespace forerun {
namespace {

// The figures are AMX's time over AVX-512's for narrow formats on Emerald Rapids, with weights from
// memory. The wide formats, which give AMX more of the work, have not been timed.
constexpr bool amx_is_faster(int rows, int inputs) {
  // Short panels do not repay filling the pipeline: up to 1.3 for 13 to 24 rows of q8_0.
  if (inputs <= 1024) return rows > 24;
  // A second tile costs nearly as much as a full one: up to 1.1.
  if (rows == kTileRows + 1 || rows == kTileRows + 2) return false;
  // 1.0 to 1.1 for 12 rows, and 1.1 to 1.2 for 8.
  return rows >= kMinAmxRows;
}

void add_amx_band(const Band& band, Totals* totals) {
  with_format(band.matrix.format, [&](auto constant) {
    constexpr Format kFormat = decltype(constant)::value;
    if constexpr (is_wide(kFormat)) {
      add_wide_band<kFormat>(band, totals);
    } else if constexpr (!is_float(kFormat)) {
      add_narrow_band<kFormat>(band, totals);
    }
  });
}

// Chooses between AMX and AVX-512. Floats never use AMX, which would round their sums differently.
void multiply_either(const Matrix& matrix, int group, const PreparedRows& inputs, float* out,
                     size_t stride, bool accumulate) {
  const bool taken = !is_float(matrix.format) && amx_is_faster(inputs.rows, matrix.inputs);
  (taken ? multiply<add_amx_band> : kAvx512Kernels.multiply)(matrix, group, inputs, out, stride,
                                                             accumulate);
}

}  // namespace

const Kernels kAmxKernels = kernel_table("amx", multiply_either);

}  // namespace forerun
