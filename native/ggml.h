// Reads the quantised blocks of GGUF files.
#pragma once

#include "group.h"

namespace forerun {

// `inputs` is a multiple of the format's block: kGroup, or kNest times that if it is nested.
size_t ggml_row_bytes(Format format, int inputs);

Group ggml_group(Format format, const uint8_t* row, int group);

}  // namespace forerun
