// Builds the weights of sublayers for Python, which names each matrix and norm by its role.
#pragma once

#include <map>

#include "../layers/layer.h"
#include "matrices.h"

namespace forerun {
namespace {

using Matrices = std::map<std::string, OwnedMatrix>;
using Vectors = std::map<std::string, Vector>;

// A sublayer's weights, and the arrays that they point into.
template <class Kinds>
struct Owned {
  Kinds weights;
  Matrices matrices;
};

using OwnedMixer = Owned<MixerWeights>;
using OwnedFeedForward = Owned<FeedForwardWeights>;
using OwnedGate = Owned<StreamGateWeights>;
using OwnedNgrams = Owned<NgramWeights>;

struct Roles {
  const Matrices& matrices;
  const Vectors& vectors;

  Matrix matrix(const char* role) const {
    dimension(table(role).outputs);
    return table(role);
  }
  // A table is only used to look up rows, so it may have more than kMaxDimension of them.
  Matrix table(const char* role) const {
    require(matrices.count(role), "a layer lacks a matrix");
    return matrices.at(role).view;
  }
  Matrix optional(const char* role) const { return matrices.count(role) ? matrix(role) : Matrix{}; }
  Values values(const char* role) const {
    return vectors.count(role) ? copied(vectors.at(role)) : Values();
  }
};

OwnedMixer attention(const Matrices& matrices, const Vectors& vectors, int head_dim,
                     float score_scale, const std::vector<float>& rope_frequencies,
                     float rope_magnitude, int window, bool norm_before_residual,
                     bool bidirectional, bool shared_window, float branch_scale, bool gated,
                     bool norms_values, int kv_layer, bool keeps_only_window, int index_block,
                     int index_chosen, bool quantises_kv, float query_growth, int query_period) {
  const Roles roles = {matrices, vectors};
  return {AttentionWeights{roles.matrix("query"),
                           roles.optional("key"),
                           roles.optional("value"),
                           roles.matrix("output"),
                           roles.values("attention_norm"),
                           roles.values("query_norm"),
                           roles.values("key_norm"),
                           {roles.values("attention_out_norm"), branch_scale},
                           head_dim,
                           score_scale,
                           {rope_frequencies, rope_magnitude},
                           window,
                           roles.values("state_norm"),
                           norm_before_residual,
                           bidirectional,
                           shared_window,
                           gated,
                           roles.values("sinks"),
                           norms_values,
                           kv_layer,
                           keeps_only_window,
                           {roles.optional("index_query"), roles.optional("index_key"),
                            roles.values("index_query_norm"), roles.values("index_key_norm"),
                            index_block, index_chosen},
                           quantises_kv,
                           query_growth,
                           query_period,
                           {roles.optional("attention_conv"), roles.values("attention_conv_base")}},
          matrices};
}

OwnedMixer delta_net(const Matrices& matrices, const Vectors& vectors, int key_heads, bool tiled,
                     bool sigmoid_gate) {
  const Roles roles = {matrices, vectors};
  return {DeltaNetWeights{
              roles.matrix("delta_query"), roles.matrix("delta_key"), roles.matrix("delta_value"),
              roles.matrix("delta_gate"), roles.matrix("delta_rate"), roles.matrix("delta_decay"),
              roles.matrix("delta_output"), roles.values("attention_norm"),
              roles.values("delta_gain"), roles.values("delta_taps"), roles.values("decay_bias"),
              roles.values("decay_scale"), key_heads, tiled, sigmoid_gate},
          matrices};
}

OwnedMixer short_convolution(const Matrices& matrices, const Vectors& vectors) {
  const Roles roles = {matrices, vectors};
  return {ShortConvolutionWeights{roles.matrix("conv_input"), roles.matrix("conv_output"),
                                  roles.values("attention_norm"), roles.values("conv_taps"),
                                  roles.values("conv_bias")},
          matrices};
}

GatedMlpWeights mlp_weights(const Roles& roles, const Activation& activation,
                            ResidualAdd residual_add) {
  return {roles.matrix("gate"),
          roles.matrix("up"),
          roles.matrix("down"),
          roles.values("mlp_norm"),
          std::move(residual_add),
          activation,
          {roles.optional("mlp_conv"), roles.values("mlp_conv_base")}};
}

OwnedFeedForward gated_mlp(const Matrices& matrices, const Vectors& vectors,
                           const Activation& activation, float branch_scale) {
  const Roles roles = {matrices, vectors};
  return {mlp_weights(roles, activation, {roles.values("mlp_out_norm"), branch_scale}), matrices};
}

OwnedFeedForward experts(const Matrices& matrices, const Vectors& vectors,
                         const Activation& activation, float branch_scale, int chosen, bool sigmoid,
                         bool normalised, float scale) {
  const Roles roles = {matrices, vectors};
  std::optional<GatedMlpWeights> shared;
  if (matrices.count("gate")) {
    shared = mlp_weights(roles, activation, {roles.values("shared_out_norm")});
  }
  return {ExpertWeights{roles.matrix("router"),
                        roles.matrix("expert_gate"),
                        roles.matrix("expert_up"),
                        roles.matrix("expert_down"),
                        {chosen, sigmoid, normalised, scale, roles.values("choice_bias"),
                         roles.values("expert_scales")},
                        activation,
                        roles.values("mlp_norm"),
                        {roles.values("mlp_out_norm"), branch_scale},
                        shared,
                        roles.optional("shared_gate"),
                        roles.values("router_norm"),
                        roles.values("experts_norm"),
                        roles.values("experts_out_norm")},
          matrices};
}

OwnedFeedForward layer_embedding(const Matrices& matrices, const Vectors& vectors, int first,
                                 int total) {
  total = dimension(total);
  const Roles roles = {matrices, vectors};
  return {LayerEmbeddingWeights{roles.matrix("layer_gate"),
                                roles.matrix("layer_projection"),
                                {roles.values("layer_out_norm")},
                                first,
                                total},
          matrices};
}

OwnedGate stream_gate(const Matrices& matrices, const Vectors& vectors) {
  const Roles roles = {matrices, vectors};
  return {
      {roles.values("norm"), roles.matrix("down"), roles.matrix("up"), roles.optional("inject")},
      matrices};
}

OwnedNgrams ngram_embedding(const Matrices& matrices, const Vectors& vectors,
                            const std::vector<uint64_t>& multipliers, const std::vector<int>& sizes,
                            int boundary) {
  const Roles roles = {matrices, vectors};
  return {{roles.table("ngram_table"),
           roles.matrix("ngram_key"),
           roles.matrix("ngram_value"),
           roles.values("ngram_key_norm"),
           roles.values("ngram_query_norm"),
           roles.values("ngram_conv_norm"),
           roles.values("ngram_taps"),
           {multipliers, sizes, boundary}},
          matrices};
}

}  // namespace
}  // namespace forerun
