#include "layer.h"

namespace forerun {

size_t page_bytes(const std::vector<LayerWeights>& layers) {
  require(!layers.empty(), "a model needs a layer");
  size_t bytes = 0;
  for (const LayerWeights& layer : layers) {
    bytes += std::visit([](const auto& kind) { return page_bytes(kind); }, layer.mixer);
  }
  return bytes;
}

Layer::Layer(const LayerWeights& weights, const LayerSetup& setup, int ngram_state_index)
    : mixer(std::visit([&](const auto& kind) { return build(kind, setup); }, weights.mixer)),
      work_(&setup.work),
      scale_(weights.scale) {
  for (const FeedForwardWeights& sublayer : weights.feed_forwards) {
    feed_forwards_.push_back(
        std::visit([&](const auto& kind) { return build(kind, setup.work); }, sublayer));
  }
  require(weights.gates.size() == (work_->stream_count ? 1 + feed_forwards_.size() : 0),
          "each block needs a gate, if there are streams");
  for (const StreamGateWeights& gate : weights.gates) {
    require(gate.inject.outputs, "a block's gate must write to the streams");
    gates_.emplace_back(gate, *work_);
  }
  if (weights.ngrams)
    ngrams = std::make_unique<NgramEmbedding>(*weights.ngrams, *work_, ngram_state_index);
}

void Layer::store() {
  if (ngrams) ngrams->add_to_streams();
  if (!gates_.empty()) gates_[0].read();
  mixer->store();
}

void Layer::finish() {
  mixer->project();
  for (size_t sublayer = 0; sublayer < feed_forwards_.size(); ++sublayer) {
    if (!gates_.empty()) {
      gates_[sublayer].write();
      gates_[sublayer + 1].read();
    }
    feed_forwards_[sublayer]->forward();
  }
  if (!gates_.empty()) gates_.back().write();
  if (scale_ == 1) return;
  work_->pool.run(work_->rows, [&](int row, int) {
    float* residual = work_->residual[row];
    for (int i = 0; i < work_->hidden; ++i) residual[i] *= scale_;
  });
}

}  // namespace forerun
