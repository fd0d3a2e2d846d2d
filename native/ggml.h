// Reads the quantisation blocks of GGUF files.
#pragma once

#include "group.h"

namespace forerun {

constexpr int ggml_block_inputs(Format format) { return has_span_scale(format) ? kSpan : kGroup; }

// `inputs` must be a multiple of ggml_block_inputs(format).
size_t ggml_row_bytes(Format format, int inputs);

WeightGroup ggml_group(Format format, const uint8_t* row, int group);

}  // namespace forerun
