// Grouped-query attention over paged KV, in which a row sees its sequence and its own branch.
#pragma once

#include <memory>

#include "dynamic_convolution.h"
#include "indexer.h"

namespace forerun {

struct AttentionWeights {
  Matrix query, key, value, output;
  Norm input_norm;
  Norm query_norm, key_norm;  // applied to each attention head, before RoPE
  ResidualAdd residual_add;
  int head_dim;
  float score_scale;
  Rope rope;
  int window;  // positions that a row sees, its own included; 0 is all
  // In an EAGLE-3 draft head, attention reads a hidden state beside each embedding. That hidden
  // state replaces the embedding in the residual, after its norm if `norm_before_residual`.
  Norm hidden_state_norm = {};
  bool norm_before_residual = false;
  // In a block drafter, a row may see all of its segment, and have the window of the first row.
  bool bidirectional = false;
  bool shared_window = false;
  bool gated = false;  // each query is followed by as many gates, whose sigmoids scale its result
  Values sinks = {};   // a sink score for each attention head
  // In Gemma 4, `value` may be absent: it is then the keys, before their norm.
  bool norms_values = false;
  // The layer whose KV this layer reads instead of computing its own, or -1.
  int kv_layer = -1;
  bool keeps_only_window = false;
  IndexerWeights indexer = {};
  bool quantises_kv = false;  // in the pages; a window keeps 16 bits
  // Ministral 3 scales a query by 1 + growth * ln(1 + position / period), in whole periods.
  float query_growth = 0;
  int query_period = 1;
  DynamicConvolutionWeights convolution = {};
};

size_t page_bytes(const AttentionWeights& weights);
std::unique_ptr<Mixer> build(const AttentionWeights& weights, const LayerSetup& setup);

}  // namespace forerun
