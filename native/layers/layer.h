// A layer, built from the weights of whichever kinds of sublayer it has.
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

// Each kind of sublayer is listed here, and has its own `build`. A mixer has a `page_bytes` too.
using MixerWeights = std::variant<AttentionWeights, DeltaNetWeights, ShortConvolutionWeights>;
using FeedForwardWeights = std::variant<GatedMlpWeights, ExpertWeights, LayerEmbeddingWeights>;

struct LayerWeights {
  MixerWeights mixer;
  std::vector<FeedForwardWeights> feed_forwards;
  float scale = 1;                            // multiplies the residual at the layer's end
  std::vector<StreamGateWeights> gates = {};  // one for each sublayer, if there are streams
  std::optional<NgramWeights> ngrams = {};
};

// The size of one KV page, summed over all layers.
size_t page_bytes(const std::vector<LayerWeights>& layers);

class Layer {
 public:
  // The layer's n-gram embedding, if any, owns the LayerState at `ngram_state_index`.
  Layer(const LayerWeights& weights, const LayerSetup& setup, int ngram_state_index);

  // `store` runs everything before the mixer's `mix`, and `finish` everything after it.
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
