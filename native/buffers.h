// Working memory for a pass. It grows to the largest pass seen, and is then reused.
#pragma once

#include <initializer_list>
#include <vector>

#include "kernels.h"

namespace forerun {

struct alignas(64) CacheLine {
  float values[kLanes];
};

// Rows of floats, aligned to cache lines. Columns beyond `width` stay zero if nobody writes them.
class Rows {
 public:
  // The extra line keeps rows whose size is a power of two out of each other's cache sets.
  explicit Rows(int width) : stride_(padded(width) + kLanes) {}

  void reserve(int rows) {
    if (lines_.size() < rows * stride_ / kLanes) lines_.resize(rows * stride_ / kLanes);
  }
  float* operator[](int row) { return reinterpret_cast<float*>(lines_.data()) + row * stride_; }
  size_t stride() const { return stride_; }

 private:
  size_t stride_;
  std::vector<CacheLine> lines_;
};

// The activations that some matrices are about to read, prepared once for each format among them.
class Inputs {
 public:
  explicit Inputs(const Kernels& kernels) : kernels_(kernels) {}

  void reset(int rows, std::initializer_list<const Matrix*> readers) {
    for (Prepared& prepared : prepared_) prepared.rows = 0;
    for (const Matrix* matrix : readers) {
      groups_ = ceil_div(matrix->inputs, kGroup);
      std::vector<CacheLine>& lines = storage_[int(matrix->format)];
      const size_t needed =
          size_t(rows + kMaxTileRows) * groups_ * kMaxPreparedGroupBytes / sizeof(CacheLine);
      if (lines.size() < needed) lines.resize(needed);
      prepared_[int(matrix->format)] = {matrix->format, rows, groups_,
                                        reinterpret_cast<uint8_t*>(lines.data())};
    }
  }

  void set_groups(int row, const float* values, int first, int count) const {
    for (const Prepared& prepared : prepared_) {
      if (prepared.rows) kernels_.prepare(prepared, row, values, first, count);
    }
  }
  void set_row(int row, const float* values) const { set_groups(row, values, 0, groups_); }

  // Computes outputs group * kGroup onward, kGroup of them, for every row.
  void multiply(const Matrix& matrix, int group, float* out, size_t stride,
                bool accumulate = false) const {
    kernels_.multiply(matrix, group, prepared_[int(matrix.format)], out, stride, accumulate);
  }

 private:
  const Kernels& kernels_;
  int groups_ = 0;
  Prepared prepared_[kFormats] = {};
  std::vector<CacheLine> storage_[kFormats];
};

inline int output_groups(const Matrix& matrix) { return ceil_div(matrix.outputs, kGroup); }

}  // namespace forerun
