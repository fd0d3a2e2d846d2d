// Grouped-query attention over paged KV, in which a row sees its sequence and its own branch.
#pragma once

#include <memory>

#include "indexer.h"

namespace forerun {

struct AttentionWeights {
  Matrix query, key, value, output;
  Norm input_norm;
  Norm query_norm, key_norm;  // of each head, before RoPE
  Joining joining;
  int head_dim;
  float score_scale;
  Rope rope;
  int window;  // positions that a row sees, its own included; 0 is all
  // In an EAGLE-3 head, attention reads a state beside each embedding, and that state takes the
  // embedding's place in the residual: as it came, or after its norm.
  Norm state_norm = {};
  bool norm_before_residual = false;
  // In a block drafter, a row may see all of its segment, and have the window of the first row.
  bool bidirectional = false;
  bool shared_window = false;
  bool gated = false;  // each query is followed by as many gates, whose sigmoids scale its result
  Values sinks = {};   // a score for each head
  // In Gemma 4, `value` may be absent: it is then the keys, before their norm.
  bool norms_values = false;
  // The layer whose KV it reads, in place of having keys and values.
  int kv_layer = -1;
  bool keeps_only_window = false;
  IndexerWeights indexer = {};
  bool quantises_kv = false;  // in the pages; a window keeps 16 bits
  // Ministral 3 scales a query by 1 + growth * ln(1 + position / period), in whole periods.
  float query_growth = 0;
  int query_period = 1;
};

size_t page_bytes(const AttentionWeights& weights);
std::unique_ptr<Mixer> build(const AttentionWeights& weights, const Site& site);

}  // namespace forerun
