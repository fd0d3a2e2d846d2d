#include "layer_embedding.h"

#include <cmath>

#include "../pack.h"

namespace forerun {
namespace {

constexpr char kPartsBufferName[] = "layer embeddings";

class LayerEmbedding : public FeedForward {
 public:
  LayerEmbedding(const LayerEmbeddingWeights& weights, Workspace& work)
      : weights_(weights),
        work_(work),
        parts_(work.buffer(kPartsBufferName, weights.total)),
        gate_(work.buffer("gate", weights.gate.outputs)) {}

  void forward() override {
    const int size = weights_.gate.outputs;
    work_.prepare(work_.residual, {&weights_.gate});
    work_.pool.run(output_groups(weights_.gate), [&](int group, int) {
      const int first = group * kGroup;
      work_.inputs.multiply(weights_.gate, group, gate_[0], gate_.stride());
      for (int row = 0; row < work_.rows; ++row) {
        const float* part = parts_[work_.origin(row)] + weights_.first;
        work_.kernels.activate({Activation::Kind::gelu}, gate_[row] + first, part + first,
                               smaller(kGroup, size - first));
      }
    });
    work_.add_to_residual(weights_.projection, gate_, weights_.residual_add);
  }

 private:
  const LayerEmbeddingWeights weights_;
  Workspace& work_;
  RowBuffer &parts_, &gate_;
};

}  // namespace

LayerEmbeddings::LayerEmbeddings(const LayerEmbeddingTables& tables, int vocabulary,
                                 Workspace& work)
    : tables_(tables),
      work_(work),
      parts_(work.buffer(kPartsBufferName, tables.table.inputs)),
      looked_up_(work.buffer("looked up", tables.table.inputs)) {
  const int total = tables.table.inputs, size = int(tables.norm.size());
  require(tables.table.outputs >= vocabulary && sized(tables.projection, total, work.hidden) &&
              size > 0 && size <= kMaxHeadDim && total % size == 0,
          "the layers' embeddings have the wrong shape");
}

void LayerEmbeddings::compute() {
  const int size = int(tables_.norm.size()), total = tables_.table.inputs;
  work_.prepare(work_.residual, {&tables_.projection});
  work_.project({{tables_.projection, parts_}});
  work_.pool.run(work_.rows, [&](int row, int) {
    float *parts = parts_[row], *own = looked_up_[row];
    unpack_row(tables_.table, work_.batch->rows[row].token, own);
    // Dividing by the square root of the width before a norm only changes its epsilon.
    for (int first = 0; first < total; first += size) {
      work_.norm_head(tables_.norm, parts + first, work_.epsilon * float(work_.hidden));
    }
    const float scale = std::sqrt(float(size)), half = std::sqrt(0.5f);
    for (int i = 0; i < total; ++i) parts[i] = (parts[i] + scale * own[i]) * half;
  });
}

std::unique_ptr<FeedForward> build(const LayerEmbeddingWeights& weights, Workspace& work) {
  const int size = weights.gate.outputs;
  require(sized(weights.gate, size, work.hidden) && sized(weights.projection, work.hidden, size) &&
              sized(weights.residual_add.norm, work.hidden) && weights.first >= 0 &&
              weights.first <= weights.total - size,
          "a layer's embedding has the wrong shape");
  return std::make_unique<LayerEmbedding>(weights, work);
}

}  // namespace forerun
