// Working memory for a pass. It grows to the largest pass seen, and is then reused.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <numeric>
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
class RowBuffer {
 public:
  // The extra line keeps rows whose size is a power of two out of each other's cache sets.
  explicit RowBuffer(int width) : stride_(padded(width) + kLanes) {}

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

// The input activations of some matrices, prepared (quantised, for most formats) once for each
// weight format among them. There may be several sets of rows, one for each expert.
class MatmulInputs {
 public:
  explicit MatmulInputs(const Kernels& kernels) : kernels_(kernels) {}

  // Makes room for the inputs of `readers`. A matrix with no outputs is absent, and is skipped.
  void reset(int rows, Readers readers) { reset(&rows, 1, readers); }
  void reset(const int* rows, int sets, Readers readers) {
    formats_.clear();
    for (const Matrix* matrix : readers) {
      const int format = int(matrix->format);
      if (!matrix->outputs || std::count(formats_.begin(), formats_.end(), format)) continue;
      formats_.push_back(format);
      const int groups = ceil_div(matrix->inputs, kGroup);
      const auto lines = [&](size_t spans) {
        return spans * kernels_.span_bytes(matrix->format) / sizeof(CacheLine);
      };
      const size_t row_lines = lines(ceil_div(groups, kSpanGroups));
      const size_t needed =
          std::accumulate(rows, rows + sets, size_t(0)) * row_lines + lines(kSpareRows);
      if (storage_[format].size() < needed) storage_[format].resize(needed);
      CacheLine* next = storage_[format].data();
      prepared_[format].clear();
      for (int set = 0; set < sets; next += rows[set++] * row_lines) {
        prepared_[format].push_back(
            {matrix->format, rows[set], groups, reinterpret_cast<uint8_t*>(next)});
      }
    }
  }

  void set_row(int row, const float* values, int set = 0) const {
    for (int format : formats_) kernels_.prepare(prepared_[format][set], row, values);
  }

  // Copies a prepared row from one set to another, which saves preparing it twice.
  void copy_row(int from_row, int from_set, int row, int set) const {
    for (int format : formats_) {
      const PreparedRows &from = prepared_[format][from_set], &to = prepared_[format][set];
      const size_t bytes = kernels_.span_bytes(to.format);
      for (size_t span = 0; span < size_t(ceil_div(to.groups, kSpanGroups)); ++span) {
        std::memcpy(to.data + (span * to.rows + row) * bytes,
                    from.data + (span * from.rows + from_row) * bytes, bytes);
      }
    }
  }

  // Computes kGroup outputs, from group * kGroup on, for every row.
  void multiply(const Matrix& matrix, int group, float* out, size_t stride, bool accumulate = false,
                int set = 0) const {
    kernels_.multiply(matrix, group, prepared_[int(matrix.format)][set], out + group * kGroup,
                      stride, accumulate);
  }

  // Like `multiply`, for activation(gate) * up. `scratch` holds gated_scratch_floats(rows).
  void multiply_gated(const Matrix& gate, const Matrix& up, const Activation& activation, int group,
                      float* out, size_t stride, float* scratch, int set = 0) const {
    const PreparedRows& ups = prepared_[int(up.format)][set];
    float *gates = scratch, *values = scratch + ups.rows * kGroup;
    out += group * kGroup;
    kernels_.multiply(gate, group, prepared_[int(gate.format)][set], gates, kGroup, false);
    for (int row = 0; row < ups.rows; ++row) prefetch_for_write(out + row * stride, kGroup);
    kernels_.multiply(up, group, ups, values, kGroup, false);
    kernels_.activate(activation, gates, values, ups.rows * kGroup);
    for (int row = 0; row < ups.rows; ++row)
      std::copy_n(gates + row * kGroup, kGroup, out + row * stride);
  }
  static size_t gated_scratch_floats(int rows) { return size_t(2) * rows * kGroup; }

 private:
  const Kernels& kernels_;
  std::vector<int> formats_;
  std::vector<PreparedRows> prepared_[kFormatCount];
  std::vector<CacheLine> storage_[kFormatCount];
};

inline int output_groups(const Matrix& matrix) { return ceil_div(matrix.outputs, kGroup); }

}  // namespace forerun
