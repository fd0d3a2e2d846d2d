// The single-threaded kernels, one table for each instruction set.
//
// No result depends on which rows are computed together. Every table computes the same bits as the
// scalar one, except that AVX2 and AVX-512BW round the inputs of 8-bit levels their own way, and
// have their own twin.
#pragma once

#include "kv_layout.h"

namespace forerun {

constexpr int kMaxHeadDim = 4096;
constexpr int kMaxRows = 4096;  // of a pass

// AMX reads so many rows at once, whether they exist or not.
constexpr int kSpareRows = 16;

// Rows of activations, in the form in which the tiles for `format` read them, as [span][row].
struct Prepared {
  Format format;
  int rows;
  int groups;
  uint8_t* data;  // has room for kSpareRows more
};

// One head of one row. It attends to slots 0 to in_line - 1, and then to the `branch` slots, which
// hold the following positions. It ignores the positions before `first`.
struct Query {
  const float* values;
  float* out;
  int first;
  int in_line;
  int branch_length;
  const int* branch;
  float sink;                       // a score that takes its share of the softmax, and has no value
  const uint8_t* unseen = nullptr;  // for each position, whether it is passed over
};

// Queries that share one reading of the cache.
constexpr int kMaxQueries = 72;
// Of those, no instruction set takes more at once.
constexpr int kTallestTile = 12;

// Attention takes the positions in fixed blocks, each with a softmax of its own, so that threads
// can share a long context. A query's partial result for a block has the weighted sum of the
// values, and after that the highest score and the sum of the weights.
constexpr int kBlockPositions = 256;

static constexpr size_t partial_floats(int head_dim) { return padded(head_dim) + kLanes; }

// For trees of up to so many nodes.
static constexpr size_t attention_scratch_floats(int nodes, int head_dim) {
  const size_t slots = padded(kBlockPositions + nodes);
  return (kTallestTile + 2) * (slots + kLanes) +
         (kTallestTile * slots + kMaxQueries * padded(head_dim)) / 2;
}

// What a gate does to the value beside it.
struct Activation {
  enum class Kind { silu, gelu, sigmoid, clamped };

  Kind kind;
  float limit = 0, slope = 0;  // of gpt-oss's clamped SiLU
};

// One token's effect on one head of a Gated DeltaNet.
struct DeltaStep {
  const float *query, *key, *value;
  float decay, rate;
};

struct Kernels {
  const char* name;

  // Of one prepared span of one row.
  size_t (*span_bytes)(Format format);
  void (*prepare)(const Prepared& into, int row, const float* values);

  // Sets, or adds to, out[row * stride + i], for the kGroup outputs from group * kGroup on.
  void (*multiply)(const Matrix& matrix, int group, const Prepared& inputs, float* out,
                   size_t stride, bool accumulate);

  // Buffers are zero-padded to padded(size).
  void (*rms_norm)(const float* values, const float* weights, int size, float epsilon, float* out);
  void (*activate)(const Activation& activation, float* gate, const float* up, int size);
  void (*soft_cap)(float* logits, int size, float cap);
  void (*rotate)(float* head, const float* cos, const float* sin, int pairs, float scale);

  void (*store)(const HeadCache& cache, int slot, const float* key, const float* value);
  // Writes partial results as [block][query]. A block that a query does not see leaves no trace.
  void (*attend)(const HeadCache& cache, const Query* queries, int count, int first_block,
                 int blocks, float* partials, float* scratch);
  // Makes a query's result from its partial ones, which lie `stride` floats apart, and spoils them.
  void (*merge)(const Query& query, int head_dim, float* partials, int blocks, size_t stride);
  // The sum of the positive products of one f16 key with some queries. `size` fills whole vectors.
  float (*index_score)(const float* queries, int count, int size, const uint16_t* key);

  // Takes a strip of a head's state, [key_dim][kGroup] from `column` on, one token further. The two
  // strips may be the same. `out`, if given, gets the strip's share of the token's result.
  void (*delta_step)(const DeltaStep& step, int key_dim, int column, const float* from, float* to,
                     float* out);

  // Reads memory and does next to nothing with it, to measure bandwidth.
  uint32_t (*read)(const uint8_t* data, size_t bytes, int streams, bool prefetch);
};

// Whether this processor streams weights faster through its second cache.
extern const bool kFetchesFar;

extern const Kernels kScalarKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx2TwinKernels;
extern const Kernels kAvxVnniKernels;
extern const Kernels kAvx512BwKernels;
extern const Kernels kAvx512Kernels;
extern const Kernels kAmxKernels;
extern const Kernels kNeonKernels;
extern const Kernels kI8mmKernels;

}  // namespace forerun
