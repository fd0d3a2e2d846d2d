// Packing, unpacking and multiplying one matrix, for Python.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>

#include "../buffers.h"
#include "../batch.h"
#include "../cpu.h"
#include "../ggml.h"
#include "../pack.h"
#include "arrays.h"

namespace forerun {
namespace {

// Checks a row count. Only an n-gram table may exceed kMaxDimension.
int table_rows(int64_t rows) {
  require(rows >= 1 && rows <= 1 << 30, "a matrix has 1 to 1073741824 rows");
  return int(rows);
}

Matrix checked_matrix(Format format, int64_t outputs, int64_t inputs, const uint8_t* data,
                      size_t size, int count = 1) {
  const Matrix matrix = {format,  table_rows(outputs), dimension(inputs), data,
                         nullptr, dimension(count)};
  require(!is_ggml(format) || !has_span_scale(format) || inputs % kSpan == 0,
          "the rows must be whole blocks");
  require(size % count == 0 && size / count == packed_bytes(format, matrix.outputs, matrix.inputs),
          "the packed data has the wrong size");
  return matrix;
}

// A Matrix that keeps its memory alive. In a stack, the methods see only the first matrix.
struct OwnedMatrix {
  OwnedMatrix(Format format, int outputs, int inputs, Array<const uint8_t, 1> packed,
              std::optional<Vector> biases, int count)
      : view(checked_matrix(format, outputs, inputs, packed.data(), packed.size(), count)),
        data(packed) {
    if (!biases) return;
    require(biases->size() == size_t(count) * outputs, "the bias needs one value for each output");
    bias = std::make_shared<std::vector<float>>(size_t(count) * padded(outputs));
    for (size_t index = 0; index < size_t(count); ++index) {
      std::copy_n(biases->data() + index * outputs, outputs,
                  bias->data() + index * padded(outputs));
    }
    view.bias = bias->data();
  }

  FloatTable unpack() const {
    FloatTable table = new_table(view.outputs, view.inputs);
    for (int output = 0; output < view.outputs; ++output) {
      unpack_row(view, output, &table(output, 0));
    }
    return table;
  }

  FloatTable rows(const std::vector<int>& outputs) const {
    FloatTable table = new_table(outputs.size(), view.inputs);
    for (size_t row = 0; row < outputs.size(); ++row) {
      require(outputs[row] >= 0 && outputs[row] < view.outputs, "a row is outside the matrix");
      unpack_row(view, outputs[row], &table(row, 0));
    }
    return table;
  }

  FloatTable multiply(Array<const float, 2> values, const std::string& kernels, Pool* given) const {
    require(values.shape(1) == size_t(view.inputs), "the rows have the wrong length");
    require(values.shape(0) >= 1 && values.shape(0) <= kMaxRows, "there must be 1 to 4096 rows");
    const int rows = int(values.shape(0));
    MatmulInputs inputs(kernels_named(kernels));
    inputs.reset(rows, {&view});
    std::vector<float> row_values(padded(view.inputs));
    for (int row = 0; row < rows; ++row) {
      std::copy_n(&values(row, 0), view.inputs, row_values.begin());
      inputs.set_row(row, row_values.data());
    }
    FloatTable table = new_table(rows, view.outputs);
    std::optional<Pool> own;
    Pool& pool = given ? *given : own.emplace(1);
    with_pool(pool, [&] {
      pool.run(output_groups(view), [&](int group, int) {
        inputs.multiply(view, group, table.data(), padded(view.outputs));
      });
    });
    return table;
  }

  Matrix view;
  Array<const uint8_t, 1> data;
  std::shared_ptr<std::vector<float>> bias;
};

int checked_count(const Matrix& matrix, int first, size_t rows) {
  const int count = dimension(rows);
  require(first >= 0 && first <= matrix.outputs - count && first % kGroup == 0 &&
              (count % kGroup == 0 || first + count == matrix.outputs),
          "the rows must be whole groups of 32 within the matrix");
  return count;
}

bool pack_rows(Format format, int outputs, int first, Array<const float, 2> rows,
               Array<uint8_t, 1> packed, Pool& pool) {
  require(!is_ggml(format) || (scaling(format) == Scaling::plain && !has_table(format)),
          "floats cannot be rounded to this format");
  const Matrix matrix =
      checked_matrix(format, outputs, rows.shape(1), packed.data(), packed.size());
  const int count = checked_count(matrix, first, rows.shape(0));
  return with_pool(pool, [&] { return pack(matrix, first, count, rows.data(), pool); });
}

using GgmlRows = Array<const uint8_t, 2>;

int ggml_inputs(Format format, const GgmlRows& rows) {
  const int block = ggml_block_inputs(format);
  require(is_ggml(format) && rows.shape(1) % ggml_row_bytes(format, block) == 0,
          "the rows must be whole blocks");
  return dimension(rows.shape(1) / ggml_row_bytes(format, block) * block);
}

bool pack_ggml_rows(Format format, int outputs, int first, GgmlRows rows, Array<uint8_t, 1> packed,
                    Pool& pool) {
  const Matrix matrix =
      checked_matrix(format, outputs, ggml_inputs(format, rows), packed.data(), packed.size());
  const int count = checked_count(matrix, first, rows.shape(0));
  return with_pool(pool, [&] { return pack_ggml(matrix, first, count, rows.data(), pool); });
}

FloatTable dequantise(Format format, GgmlRows rows) {
  const int inputs = ggml_inputs(format, rows);
  FloatTable table = new_table(rows.shape(0), inputs);
  for (size_t row = 0; row < rows.shape(0); ++row) {
    for (int input = 0; input < inputs; input += kGroup) {
      ggml_group(format, &rows(row, 0), input / kGroup).to_floats(format, &table(row, input));
    }
  }
  return table;
}

}  // namespace
}  // namespace forerun
