// Converts between rows of weights and the packed layout of layout.h.
#pragma once

#include "layout.h"
#include "pool.h"

namespace forerun {

// Packs `count` outputs of `matrix`, from `first` on, into its (writable) data. `first` is a
// multiple of kGroup, and so is `count` unless these are the last. Returns false if a weight is not
// finite, or is too large for the format. The format must be a float format, q8, q4, q8_0, q5 or
// q4_0.
bool pack(const Matrix& matrix, int first, int count, const float* weights, Pool& pool);

// Like `pack`, but losslessly from GGUF rows that are already in the matrix's quantised format.
bool pack_ggml(const Matrix& matrix, int first, int count, const uint8_t* rows, Pool& pool);

// Writes the matrix.inputs weights of one output.
void unpack_row(const Matrix& matrix, int output, float* weights);

}  // namespace forerun
