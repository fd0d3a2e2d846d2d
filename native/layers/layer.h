// A layer, built from the weights of whichever kinds of block it has.
#pragma once

#include <variant>

#include "delta_net.h"
#include "experts.h"
#include "gated_mlp.h"
#include "layer_embedding.h"
#include "ngram_embedding.h"
#include "self_attention.h"
#include "short_convolution.h"
#include "streams.h"

namespace forerun {

// A kind of block is listed here, and has its own `build`. A mixer has a `page_bytes` too.
using MixerWeights = std::variant<AttentionWeights, DeltaNetWeights, ShortConvolutionWeights>;
using FeedForwardWeights = std::variant<GatedMlpWeights, ExpertWeights, LayerEmbeddingWeights>;

struct LayerWeights {
  MixerWeights mixer;
  std::vector<FeedForwardWeights> feed_forwards;
  float scale = 1;                            // of the whole residual, at the layer's end
  std::vector<StreamGateWeights> gates = {};  // one for each block, if there are streams
  std::optional<NgramWeights> ngrams = {};
};

// Of one KV page, through all layers.
size_t page_bytes(const std::vector<LayerWeights>& layers);

class Layer {
 public:
  // If it has n-grams, they take that part of the state.
  Layer(const LayerWeights& weights, const Site& site, int spare_state);

  // All up to the mixer's `mix`, and all that follows it.
  void store();
  void finish();

  std::unique_ptr<Mixer> mixer;
  std::unique_ptr<NgramEmbedding> ngrams;

 private:
  std::vector<std::unique_ptr<FeedForward>> feed_forwards_;
  std::vector<StreamGate> gates_;
  Workspace* work_;
  float scale_;
};

}  // namespace forerun
