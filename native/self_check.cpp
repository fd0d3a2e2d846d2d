#include "self_check.h"

#include <random>

#include "buffers.h"
#include "pack.h"

namespace forerun {
namespace {

// These sizes are large enough for AMX to be used, with one tile of rows and with two.
constexpr int kInputs = 33 * kGroup;
constexpr int kRowCounts[] = {kSpareRows, kSpareRows + 3};

std::vector<float> random_floats(int count, std::minstd_rand& random) {
  std::vector<float> values(count);
  for (float& value : values) value = float(random() % 2001) / 1000 - 1;
  return values;
}

std::vector<float> product(const Kernels& kernels, const Matrix& matrix,
                           const std::vector<float>& values) {
  const int rows = int(values.size()) / kInputs;
  MatmulInputs inputs(kernels);
  inputs.reset(rows, {&matrix});
  for (int row = 0; row < rows; ++row) inputs.set_row(row, &values[row * kInputs]);
  std::vector<float> out(rows * kGroup);
  inputs.multiply(matrix, 0, out.data(), kGroup);
  return out;
}

}  // namespace

bool agrees_with_scalar(const Kernels& kernels) {
  std::minstd_rand random;
  Pool pool(1);
  for (const Format format : {Format::q8, Format::q4, Format::q8_0, Format::q4_0}) {
    std::vector<uint8_t> data(packed_bytes(format, kGroup, kInputs));
    const Matrix matrix = {format, kGroup, kInputs, data.data(), nullptr};
    pack(matrix, 0, kGroup, random_floats(kGroup * kInputs, random).data(), pool);
    for (const int rows : kRowCounts) {
      const std::vector<float> values = random_floats(rows * kInputs, random);
      if (product(kernels, matrix, values) != product(kScalarKernels, matrix, values)) return false;
    }
  }
  return true;
}

}  // namespace forerun
