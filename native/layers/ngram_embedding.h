// Qwen4's embeddings of the last few tokens together, which are found by hashing.
#pragma once

#include "convolution.h"

namespace forerun {

struct NgramHashing {
  std::vector<uint64_t> multipliers;  // for the newest token first
  std::vector<int> sizes;             // of each head's part of the table, shortest n-grams first
  int boundary;                       // the token that no n-gram looks past
};

struct NgramWeights {
  Matrix table, key, value;
  Norm key_norm, query_norm, convolution_norm;  // of each stream
  Values taps;
  NgramHashing hashing;
};

// A row of its trail has what the convolution reads, and then the token's id plus one.
class NgramEmbedding : public Stateful {
 public:
  NgramEmbedding(const NgramWeights& weights, Workspace& work, int state_index);

  StateShape state_shape() const override;
  void add_to_streams();

 private:
  Trail& trail_of(const Row& row) const { return row.state->layer(state_index_).trail; }
  void look_up(const Row& row, float* out) const;
  void gate(int number);

  const NgramWeights weights_;
  Workspace& work_;
  const int state_index_, longest_;
  const Convolution convolution_;
  const Values ones_;
  Rows &embeddings_, &keys_, &values_, &normed_, &spare_;
};

}  // namespace forerun
