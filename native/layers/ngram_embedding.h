// Qwen4's n-gram embeddings, which are looked up by hashing the last few tokens.
#pragma once

#include "convolution.h"

namespace forerun {

struct NgramHashing {
  std::vector<uint64_t> multipliers;  // for the newest token first
  std::vector<int> sizes;             // table rows for each hash head, shortest n-grams first
  int boundary;                       // the token that no n-gram looks past
};

struct NgramWeights {
  Matrix table, key, value;
  Norm key_norm, query_norm, convolution_norm;  // applied to each stream
  Values taps;
  NgramHashing hashing;
};

// Each of this embedding's history rows has the convolution's input, and then the token id plus
// one.
class NgramEmbedding : public Stateful {
 public:
  NgramEmbedding(const NgramWeights& weights, Workspace& work, int state_index);

  StateShape state_shape() const override;
  void add_to_streams();

 private:
  TokenHistory& history_of(const Row& row) const { return row.state->layer(state_index_).history; }
  void look_up(const Row& row, float* out) const;
  void gate(int row_index);

  const NgramWeights weights_;
  Workspace& work_;
  const int state_index_, max_length_;
  const Convolution convolution_;
  const Values ones_;
  RowBuffer &embeddings_, &keys_, &values_, &normed_, &spare_;
};

}  // namespace forerun
