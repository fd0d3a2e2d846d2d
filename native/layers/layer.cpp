#include "layer.h"

#include "../require.h"

namespace forerun {

size_t page_bytes(const std::vector<LayerWeights>& layers) {
  require(!layers.empty(), "a model needs a layer");
  size_t bytes = 0;
  for (const LayerWeights& layer : layers) {
    bytes += std::visit([](const auto& kind) { return page_bytes(kind); }, layer.mixer);
  }
  return bytes;
}

Layer::Layer(const LayerWeights& weights, Workspace& work, KvMemory& kv)
    : mixer(std::visit([&](const auto& kind) { return build(kind, work, kv); }, weights.mixer)),
      feed_forward(
          std::visit([&](const auto& kind) { return build(kind, work); }, weights.feed_forward)) {}

}  // namespace forerun
