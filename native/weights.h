// The weights of a Llama-shaped model, whose families differ only in these data.
#pragma once

#include <vector>

#include "layout.h"

namespace forerun {

constexpr int kMaxHeadDim = 4096;

using Norm = std::vector<float>;  // empty where a model has none

struct Layer {
  Matrix query, key, value, output, gate, up, down;
  Norm attention_norm, mlp_norm;
  Norm query_norm, key_norm;              // of each head, before RoPE
  Norm attention_out_norm, mlp_out_norm;  // of a branch, before it joins the residual
  int rope;                               // which of the model's
  int window;                             // positions that a row sees, its own included; 0 is all
  Norm state_norm = {};                   // only in the first layer of a head
};

struct Rope {
  std::vector<float> frequencies;  // one for each pair of dimensions that turns; there may be none
  float magnitude;
};

struct Weights {
  Matrix embedding;
  std::vector<Layer> layers;
  Norm final_norm;
  Matrix head;
  std::vector<Rope> ropes;
  int head_dim;
  float epsilon, embedding_scale, score_scale;
  bool gelu;  // or else SiLU
  // Of a head: whether the state joins the residual, and is given back, after its norm.
  bool norm_before_residual = false, norm_output = false;
};

// Sizes follow from the weights; the constructor checks that they agree with each other.
struct Shape {
  explicit Shape(const Weights& weights);

  int vocabulary, outputs, hidden, intermediate, head_dim, heads, kv_heads, layers;
  bool is_head;
};

}  // namespace forerun
