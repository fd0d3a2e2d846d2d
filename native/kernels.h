// The single-threaded kernels, one table for each instruction set.
//
// No result depends on which rows are computed together. Every table computes the same bits as the
// scalar one, except that AVX2 and AVX-512BW round the inputs of 8-bit levels their own way, and
// match the scalar `avx2-twin` table instead.
#pragma once

#include "kv_layout.h"

namespace forerun {

constexpr int kMaxHeadDim = 4096;
constexpr int kMaxRows = 4096;  // in one pass

// Padding after the last row, because AMX reads this many rows at once whether they exist or not.
constexpr int kSpareRows = 16;

// Rows of activations, in the form in which the tiles for `format` read them, as [span][row].
struct PreparedRows {
  Format format;
  int rows;
  int groups;
  uint8_t* data;  // has room for kSpareRows more rows
};

// One attention head of one row. The query attends to slots 0 to linear_end - 1, and then to the
// `branch` slots, which hold the following positions. Positions before `first` are ignored.
struct Query {
  const float* values;
  float* out;
  int first;
  int linear_end;
  int branch_length;
  const int* branch;
  float sink;                       // a score that joins the softmax but has no value
  const uint8_t* masked = nullptr;  // nonzero for each position to ignore; may be null
};

// The maximum number of queries that share one read of the KV cache.
constexpr int kMaxQueries = 72;
// The maximum number of queries in one register tile, over all instruction sets.
constexpr int kMaxTileQueries = 12;

// Positions in an attention block. Each block has its own softmax, so that threads can share a long
// context. A query's partial result for a block is the weighted sum of the values, followed by the
// highest score and the sum of the weights.
constexpr int kAttentionBlockSize = 256;

static constexpr size_t partial_floats(int head_dim) { return padded(head_dim) + kLanes; }

// The scratch memory that `attend` needs for trees of up to `nodes` nodes.
static constexpr size_t attention_scratch_floats(int nodes, int head_dim) {
  const size_t slots = padded(kAttentionBlockSize + nodes);
  return (kMaxTileQueries + 2) * (slots + kLanes) +
         (kMaxTileQueries * slots + kMaxQueries * padded(head_dim)) / 2;
}

// The activation function of a gated unit: activation(gate) * up.
struct Activation {
  enum class Kind { silu, gelu, sigmoid, clamped };

  Kind kind;
  float limit = 0, slope = 0;  // of gpt-oss's clamped SiLU
};

// One token's inputs to one head of a Gated DeltaNet.
struct DeltaStep {
  const float *query, *key, *value;
  float decay, rate;
};

struct Kernels {
  const char* name;

  // The size of one prepared span of one row.
  size_t (*span_bytes)(Format format);
  void (*prepare)(const PreparedRows& into, int row, const float* values);

  // Sets, or adds to, out[row * stride + i], for the kGroup outputs from group * kGroup on.
  void (*multiply)(const Matrix& matrix, int group, const PreparedRows& inputs, float* out,
                   size_t stride, bool accumulate);

  // Buffers are zero-padded to padded(size).
  void (*rms_norm)(const float* values, const float* weights, int size, float epsilon, float* out);
  void (*activate)(const Activation& activation, float* gate, const float* up, int size);
  void (*soft_cap)(float* logits, int size, float cap);
  void (*apply_rope)(float* head, const float* cos, const float* sin, int pairs, float scale);

  void (*store)(const HeadCache& cache, int slot, const float* key, const float* value);
  // Writes partial results as [block][query]. A block that a query does not see has no effect on
  // it.
  void (*attend)(const HeadCache& cache, const Query* queries, int count, int first_block,
                 int blocks, float* partials, float* scratch);
  // Merges a query's partial results, which lie `stride` floats apart, and overwrites them.
  void (*merge)(const Query& query, int head_dim, float* partials, int blocks, size_t stride);
  // Sums ReLU(query . key) over some queries, for one f16 key. `size` is a multiple of kLanes.
  float (*index_score)(const float* queries, int count, int size, const uint16_t* key);

  // Advances one strip of a DeltaNet head's matrix, [key_dim][kGroup] from `column` on, by one
  // token. `from` and `to` may be the same. `out`, if given, gets the strip's part of the token's
  // output.
  void (*delta_step)(const DeltaStep& step, int key_dim, int column, const float* from, float* to,
                     float* out);

  // Reads memory with almost no arithmetic, to measure bandwidth.
  uint32_t (*read)(const uint8_t* data, size_t bytes, int streams, bool prefetch);
};

// Whether this processor streams weights faster when they are prefetched into L2 instead of L1.
extern const bool kPrefetchesToL2;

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
