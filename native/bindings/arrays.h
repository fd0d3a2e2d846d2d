// Array types for Python, and the checks that every binding needs.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <vector>

#include "../layout.h"
#include "../pool.h"
#include "../require.h"

namespace nb = nanobind;

namespace forerun {
namespace {

template <class Value, int kDimensions>
using Array = nb::ndarray<Value, nb::ndim<kDimensions>, nb::c_contig, nb::device::cpu>;
using FloatTable = nb::ndarray<nb::numpy, float, nb::ndim<2>>;
using Vector = Array<const float, 1>;

constexpr int64_t kMaxDimension = 1 << 24;

int dimension(int64_t size) {
  require(size > 0 && size <= kMaxDimension, "a dimension must be from 1 to 16777216");
  return int(size);
}

std::vector<float> copied(const Vector& values) {
  return {values.data(), values.data() + dimension(values.size())};
}

// Allocates a NumPy array whose rows are padded(columns) floats apart.
FloatTable new_table(size_t rows, int columns) {
  float* data = new float[rows * padded(columns)];
  const nb::capsule owner(data,
                          [](void* memory) noexcept { delete[] static_cast<float*>(memory); });
  return FloatTable(data, {rows, size_t(columns)}, owner, {padded(columns), 1});
}

// Runs `work` with the pool reserved and the GIL released.
template <class Work>
auto with_pool(Pool& pool, Work work) {
  const nb::gil_scoped_release release;
  const auto reservation = pool.reserve();
  return work();
}

}  // namespace
}  // namespace forerun
