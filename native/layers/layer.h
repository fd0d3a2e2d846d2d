// A layer, built from the weights of whichever kinds of block it has.
#pragma once

#include <variant>

#include "gated_mlp.h"
#include "self_attention.h"

namespace forerun {

// A kind of block is listed here, and has its own `build`. A mixer has a `page_bytes` too.
using MixerWeights = std::variant<AttentionWeights>;
using FeedForwardWeights = std::variant<GatedMlpWeights>;

struct LayerWeights {
  MixerWeights mixer;
  FeedForwardWeights feed_forward;
};

// Of one KV page, through all layers.
size_t page_bytes(const std::vector<LayerWeights>& layers);

struct Layer {
  Layer(const LayerWeights& weights, Workspace& work, KvMemory& kv);

  std::unique_ptr<Mixer> mixer;
  std::unique_ptr<FeedForward> feed_forward;
};

}  // namespace forerun
