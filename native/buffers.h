// Working memory for a pass. It grows to the largest pass seen, and is then reused.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <vector>

#include "kernels.h"

namespace forerun {

struct alignas(64) CacheLine {
  float values[kLanes];
};

inline float* floats_of(std::vector<CacheLine>& lines) {
  return reinterpret_cast<float*>(lines.data());
}

// Rows of floats, aligned to cache lines. Columns beyond `width` stay zero if nobody writes them.
class Rows {
 public:
  // The extra line keeps rows whose size is a power of two out of each other's cache sets.
  explicit Rows(int width) : stride_(padded(width) + kLanes) {}

  void reserve(int rows) {
    if (lines_.size() < rows * stride_ / kLanes) lines_.resize(rows * stride_ / kLanes);
  }
  float* operator[](int row) { return floats_of(lines_) + row * stride_; }
  size_t stride() const { return stride_; }

 private:
  size_t stride_;
  std::vector<CacheLine> lines_;
};

using Readers = std::initializer_list<const Matrix*>;

// The activations that some matrices are about to read, prepared once for each format among them.
// There may be several sets of rows, one for each expert.
class Inputs {
 public:
  explicit Inputs(const Kernels& kernels) : kernels_(kernels) {}

  // A reader may be absent, with no outputs.
  void reset(int rows, Readers readers) { reset(&rows, 1, readers); }
  void reset(const int* rows, int sets, Readers readers) {
    formats_.clear();
    for (const Matrix* matrix : readers) {
      const int format = int(matrix->format);
      if (!matrix->outputs || std::count(formats_.begin(), formats_.end(), format)) continue;
      formats_.push_back(format);
      groups_ = ceil_div(matrix->inputs, kGroup);
      const size_t row_lines = groups_ * kMaxPreparedGroupBytes / sizeof(CacheLine);
      size_t needed = 0;
      for (int set = 0; set < sets; ++set) needed += (rows[set] + kMaxTileRows) * row_lines;
      if (storage_[format].size() < needed) storage_[format].resize(needed);
      CacheLine* next = storage_[format].data();
      prepared_[format].clear();
      for (int set = 0; set < sets; next += (rows[set++] + kMaxTileRows) * row_lines) {
        prepared_[format].push_back(
            {matrix->format, rows[set], groups_, reinterpret_cast<uint8_t*>(next)});
      }
    }
  }

  void set_groups(int row, const float* values, int first, int count, int set = 0) const {
    for (int format : formats_) kernels_.prepare(prepared_[format][set], row, values, first, count);
  }
  void set_row(int row, const float* values, int set = 0) const {
    set_groups(row, values, 0, groups_, set);
  }

  // Computes outputs group * kGroup onward, kGroup of them, for every row.
  void multiply(const Matrix& matrix, int group, float* out, size_t stride, bool accumulate = false,
                int set = 0) const {
    kernels_.multiply(matrix, group, prepared_[int(matrix.format)][set], out, stride, accumulate);
  }

 private:
  const Kernels& kernels_;
  int groups_ = 0;
  std::vector<int> formats_;
  std::vector<Prepared> prepared_[kFormats];
  std::vector<CacheLine> storage_[kFormats];
};

inline int output_groups(const Matrix& matrix) { return ceil_div(matrix.outputs, kGroup); }

}  // namespace forerun
