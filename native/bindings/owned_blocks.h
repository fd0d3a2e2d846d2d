// The weights of a layer's blocks, for Python, which names each matrix and norm by its role.
#pragma once

#include <map>

#include "../layers/layer.h"
#include "matrices.h"

namespace forerun {
namespace {

using Matrices = std::map<std::string, OwnedMatrix>;
using Norms = std::map<std::string, Vector>;

// A block's weights, and the arrays that they point into.
template <class Kinds>
struct Owned {
  Kinds weights;
  Matrices matrices;
};

using OwnedMixer = Owned<MixerWeights>;
using OwnedFeedForward = Owned<FeedForwardWeights>;

Matrix matrix_of(const Matrices& matrices, const char* role) {
  require(matrices.count(role), "a layer lacks a matrix");
  return matrices.at(role).view;
}

Norm norm_of(const Norms& norms, const char* role) {
  return norms.count(role) ? copied(norms.at(role)) : Norm();
}

OwnedMixer attention(Matrices matrices, const Norms& norms, int head_dim, float score_scale,
                     const std::vector<float>& rope_frequencies, float rope_magnitude, int window,
                     bool norm_before_residual, bool bidirectional, bool shared_window) {
  AttentionWeights weights = {matrix_of(matrices, "query"),
                              matrix_of(matrices, "key"),
                              matrix_of(matrices, "value"),
                              matrix_of(matrices, "output"),
                              norm_of(norms, "attention_norm"),
                              norm_of(norms, "query_norm"),
                              norm_of(norms, "key_norm"),
                              norm_of(norms, "attention_out_norm"),
                              head_dim,
                              score_scale,
                              {rope_frequencies, rope_magnitude},
                              window,
                              norm_of(norms, "state_norm"),
                              norm_before_residual,
                              bidirectional,
                              shared_window};
  return {std::move(weights), std::move(matrices)};
}

OwnedFeedForward gated_mlp(Matrices matrices, const Norms& norms, bool gelu) {
  GatedMlpWeights weights = {matrix_of(matrices, "gate"),    matrix_of(matrices, "up"),
                             matrix_of(matrices, "down"),    norm_of(norms, "mlp_norm"),
                             norm_of(norms, "mlp_out_norm"), gelu};
  return {std::move(weights), std::move(matrices)};
}

}  // namespace
}  // namespace forerun
