#include "weights.h"

#include "require.h"

namespace forerun {
namespace {

bool sized(const Matrix& matrix, int outputs, int inputs) {
  return matrix.outputs == outputs && matrix.inputs == inputs;
}

bool absent_or_sized(const Norm& norm, int size) {
  return norm.empty() || int(norm.size()) == size;
}

}  // namespace

Shape::Shape(const Weights& weights) {
  require(!weights.layers.empty(), "a model needs a layer");
  require(weights.head_dim >= 2 && weights.head_dim <= kMaxHeadDim, "a head has 2 to 4096 values");
  require(!weights.ropes.empty() && weights.ropes.size() <= 16, "a model has 1 to 16 RoPEs");
  for (const Rope& rope : weights.ropes) {
    require(2 * rope.frequencies.size() <= size_t(weights.head_dim), "RoPE is wider than a head");
  }
  vocabulary = weights.embedding.outputs;
  outputs = weights.head.outputs;
  hidden = weights.embedding.inputs;
  layers = int(weights.layers.size());
  is_head = !weights.layers[0].state_norm.empty();
  intermediate = weights.layers[0].gate.outputs;
  head_dim = weights.head_dim;
  heads = weights.layers[0].query.outputs / head_dim;
  kv_heads = weights.layers[0].key.outputs / head_dim;
  require(heads > 0 && kv_heads > 0 && heads % kv_heads == 0,
          "query heads must be a multiple of KV heads");
  require(sized(weights.head, is_head ? outputs : vocabulary, hidden) &&
              weights.final_norm.size() == size_t(hidden),
          "the output weights do not match the embedding");
  for (const Layer& layer : weights.layers) {
    const int inputs = is_head && &layer == &weights.layers[0] ? 2 * hidden : hidden;
    require(layer.attention_norm.size() == size_t(hidden) &&
                sized(layer.query, heads * head_dim, inputs) &&
                sized(layer.key, kv_heads * head_dim, inputs) &&
                sized(layer.value, kv_heads * head_dim, inputs) &&
                sized(layer.output, hidden, heads * head_dim),
            "a layer's attention weights have the wrong shape");
    require(layer.mlp_norm.size() == size_t(hidden) && sized(layer.gate, intermediate, hidden) &&
                sized(layer.up, intermediate, hidden) && sized(layer.down, hidden, intermediate),
            "a layer's MLP weights have the wrong shape");
    require(absent_or_sized(layer.query_norm, head_dim) &&
                absent_or_sized(layer.key_norm, head_dim) &&
                absent_or_sized(layer.attention_out_norm, hidden) &&
                absent_or_sized(layer.mlp_out_norm, hidden) &&
                absent_or_sized(layer.state_norm, hidden),
            "a layer's norms have the wrong size");
    require(size_t(layer.rope) < weights.ropes.size() && layer.window >= 0,
            "a layer's RoPE or window is out of range");
  }
}

}  // namespace forerun
