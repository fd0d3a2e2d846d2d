#include "../simd/avx512.h"
#include "amx_matmul.h"
#include "table.h"

namespace forerun {
namespace {

// Calls `body` with the format as a constant, if AMX is the faster way. It cannot sum floats as
// the others do, and q6_k's two scales to a group would double the part that it does not speed up.
template <class Body>
FORERUN_INLINE bool on_amx(const Prepared& inputs, Body body) {
  bool taken = false;
  if (!amx_is_faster(inputs.rows, inputs.groups * kGroup)) return false;
  with_format(inputs.format, [&](auto constant) {
    constexpr Format kFormat = decltype(constant)::value;
    if constexpr (!is_float(kFormat) && scales_per_group(kFormat) == 1) {
      body(constant);
      taken = true;
    }
  });
  return taken;
}

void prepare_either(const Prepared& into, int row, const float* values, int first, int count) {
  const bool taken = on_amx(into, [&](auto format) {
    prepare_tiles<decltype(format)::value>(into, row, values, first, count);
  });
  if (!taken) kAvx512Kernels.prepare(into, row, values, first, count);
}

void multiply_either(const Matrix& matrix, int group, const Prepared& inputs, float* out,
                     size_t stride, bool accumulate) {
  const bool taken = on_amx(inputs, [&](auto format) {
    multiply_tiles<decltype(format)::value>(matrix, group, inputs, out, stride, accumulate);
  });
  if (!taken) kAvx512Kernels.multiply(matrix, group, inputs, out, stride, accumulate);
}

}  // namespace

const Kernels kAmxKernels = kernel_table("amx", prepare_either, multiply_either);

}  // namespace forerun
