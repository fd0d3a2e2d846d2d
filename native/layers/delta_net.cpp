#include "delta_net.h"

#include <cmath>

#include "convolution.h"

#include "../elementary.h"

namespace forerun {
namespace {

constexpr float kL2NormEpsilon = 1e-6f;

// Draft tokens never change the committed matrix. A tree is run on a copy of one strip at a time,
// and the accepted path is replayed, by the same steps, at the start of the next pass.
//
// A history row has a token's queries, keys and values from before the convolution, and then each
// head's rate (beta), and each head's decay. A head's matrix lies as [strip][key_dim][kGroup].
class DeltaNet : public Mixer {
 public:
  DeltaNet(const DeltaNetWeights& weights, const LayerSetup& setup)
      : weights_(weights),
        work_(setup.work),
        layer_(setup.layer),
        heads_(weights.rate.outputs),
        key_dim_(weights.key.outputs / weights.key_heads),
        value_dim_(weights.value.outputs / heads_),
        channels_(2 * weights.key.outputs + weights.value.outputs),
        strip_floats_(size_t(key_dim_) * kGroup),
        step_floats_(2 * padded(key_dim_) + padded(value_dim_)),
        convolution_(weights.taps, channels_),
        ones_(larger(key_dim_, value_dim_), 1),
        // An RMS norm with these weights gives a length of one, or of 1 / sqrt(key_dim).
        key_norm_(key_dim_, 1 / std::sqrt(float(key_dim_))),
        query_norm_(key_dim_, 1 / float(key_dim_)),
        queries_(work_.buffer("queries", weights.key.outputs)),
        keys_(work_.buffer("keys", weights.key.outputs)),
        values_(work_.buffer("values", weights.value.outputs)),
        gates_(work_.buffer("mixer gates", weights.value.outputs)),
        rates_(work_.buffer("rates", heads_)),
        decays_(work_.buffer("decays", heads_)),
        mixed_(work_.buffer("attended", weights.value.outputs)) {}

  StateShape state_shape() const override {
    return {channels_ + 2 * heads_, convolution_.lookback(), heads_ * head_floats()};
  }

  void store() override {
    const DeltaNetWeights& w = weights_;
    work_.normalise(w.input_norm, {&w.query, &w.key, &w.value, &w.gate, &w.rate, &w.decay});
    work_.project({{w.query, queries_},
                   {w.key, keys_},
                   {w.value, values_},
                   {w.gate, gates_},
                   {w.rate, rates_},
                   {w.decay, decays_}});
    work_.pool.run(work_.rows, [&](int row, int) { record_inputs(row); });

    const std::vector<Segment>& segments = work_.batch->segments;
    for (const Segment& segment : segments) {
      reserve(segment.state->layer(layer_).history.pending(), int(segment.tokens.size()));
    }
    work_.pool.run(int(segments.size()) * heads_, [&](int task, int thread) {
      const Segment& segment = segments[task / heads_];
      run_head(segment.state->layer(layer_), task % heads_, segment,
               work_.batch->first_row(task / heads_), thread);
    });
    for (const Segment& segment : segments) segment.state->layer(layer_).history.settle();
  }

  RowBuffer& mix() override { return mixed_; }

  void project() override { work_.add_to_residual(weights_.output, mixed_, {}); }

  void settle(LayerState& state) override {
    reserve(state.history.pending(), 0);
    work_.pool.run(heads_, [&](int head, int thread) { run_head(state, head, {}, 0, thread); });
    state.history.settle();
  }

 private:
  size_t head_floats() const { return ceil_div(value_dim_, kGroup) * strip_floats_; }

  void record_inputs(int row_index) {
    const Row& row = work_.batch->rows[row_index];
    float* next = row.state->layer(layer_).history.row(row.node());
    next = std::copy_n(queries_[row_index], weights_.query.outputs, next);
    next = std::copy_n(keys_[row_index], weights_.key.outputs, next);
    next = std::copy_n(values_[row_index], weights_.value.outputs, next);
    for (int head = 0; head < heads_; ++head) {
      const float x = decays_[row_index][head] + weights_.decay_bias[head];
      const float exponent =
          weights_.decay_scale[head] * (x > 20 ? x : portable_log1p(portable_exp(x)));
      next[head] = 1 / (1 + portable_exp(-rates_[row_index][head]));
      next[heads_ + head] =
          exponent < -40 ? 0 : portable_exp(exponent);  // subnormals are very slow
    }
  }

  void reserve(int pending, int nodes) {
    work_.reserve_scratch(strip_floats_ + size_t(pending + nodes) * step_floats_ +
                          size_t(nodes) * padded(value_dim_));
    paths_.resize(work_.pool.threads());
    for (std::vector<int>& path : paths_) path.reserve(nodes);
  }

  // Writes a node's query, key and value for one head.
  void convolve(TokenHistory& history, const int* parents, int node, int head, float* out) const {
    const int key_heads = weights_.key_heads, keys = weights_.key.outputs;
    const int key_head = weights_.tiled ? head % key_heads : head / (heads_ / key_heads);
    const auto part = [&](int first, int size, const Norm* norm) {
      convolution_.apply(history, parents, node, first, size, out);
      work_.kernels.activate({Activation::Kind::silu}, out, ones_.data(), size);
      if (norm) work_.norm_head(*norm, out, kL2NormEpsilon / float(size));
      std::fill(out + size, out + padded(size), 0.0f);
      out += padded(size);
    };
    part(keys + key_head * key_dim_, key_dim_, &key_norm_);
    part(2 * keys + head * value_dim_, value_dim_, nullptr);
    if (node >= 0) part(key_head * key_dim_, key_dim_, &query_norm_);
  }

  // Applies the pending tokens to one head's matrix, and then runs the segment's tree, if any.
  void run_head(LayerState& state, int head, const Segment& segment, int first_row, int thread) {
    TokenHistory& history = state.history;
    const int pending = history.pending(), nodes = int(segment.tokens.size());
    const int* parents = segment.parents.data();
    float* copy = floats_of(work_.scratch[thread]);
    float* steps = copy + strip_floats_ + size_t(pending) * step_floats_;
    float* results = steps + size_t(nodes) * step_floats_;
    const auto floats_at = [&](int node) { return steps + ptrdiff_t(node) * step_floats_; };
    const auto result_of = [&](int node) { return results + size_t(node) * padded(value_dim_); };
    for (int node = -pending; node < nodes; ++node) {
      convolve(history, parents, node, head, floats_at(node));
    }

    for (int column = 0; column < value_dim_; column += kGroup) {
      float* strip = floats_of(state.matrix) + head * head_floats() + size_t(column) * key_dim_;
      const auto step = [&](int node, const float* from, float* to, float* out) {
        const float *key = floats_at(node), *value = key + padded(key_dim_);
        const float* scalars = history.row(node) + channels_ + head;
        work_.kernels.delta_step(
            {value + padded(value_dim_), key, value, scalars[heads_], scalars[0]}, key_dim_, column,
            from, to, out);
      };
      for (int node = -pending; node < 0; ++node) step(node, strip, strip, nullptr);
      std::vector<int>& path = paths_[thread];
      for (int node = segment.cached, in_copy = -1; node < nodes; in_copy = node++) {
        // A branch is replayed from the root, unless the copy already holds the state of an
        // ancestor.
        int top = parents[node];
        for (path.clear(); top >= 0 && top != in_copy; top = parents[top]) path.push_back(top);
        const float* from = top < 0 ? strip : copy;
        for (; !path.empty(); path.pop_back(), from = copy) step(path.back(), from, copy, nullptr);
        step(node, from, copy, result_of(node));
      }
    }

    for (int node = segment.cached; node < nodes; ++node) {
      const int row = first_row + node - segment.cached, first = head * value_dim_;
      work_.norm_head(weights_.head_norm, result_of(node), work_.epsilon);
      float* out = mixed_[row] + first;
      std::copy_n(gates_[row] + first, value_dim_, out);
      const auto kind = weights_.sigmoid_gate ? Activation::Kind::sigmoid : Activation::Kind::silu;
      work_.kernels.activate({kind}, out, result_of(node), value_dim_);
    }
  }

  const DeltaNetWeights weights_;
  Workspace& work_;
  const int layer_, heads_, key_dim_, value_dim_, channels_;
  const size_t strip_floats_;
  const int step_floats_;
  const Convolution convolution_;
  const Values ones_;
  const Norm key_norm_, query_norm_;
  RowBuffer &queries_, &keys_, &values_, &gates_, &rates_, &decays_, &mixed_;
  std::vector<std::vector<int>> paths_;  // one for each thread
};

}  // namespace

std::unique_ptr<Mixer> build(const DeltaNetWeights& weights, const LayerSetup& setup) {
  const int hidden = setup.work.hidden, heads = weights.rate.outputs, key_heads = weights.key_heads;
  const int keys = weights.key.outputs, values = weights.value.outputs;
  require(setup.kv && key_heads > 0 && heads > 0 && heads % key_heads == 0 && keys > 0 &&
              keys % (2 * key_heads) == 0 && keys / key_heads <= kMaxHeadDim && values > 0 &&
              values % heads == 0 && values / heads <= kMaxHeadDim,
          "a DeltaNet's heads have the wrong size");
  require(sized(weights.query, keys, hidden) && sized(weights.key, keys, hidden) &&
              sized(weights.value, values, hidden) && sized(weights.gate, values, hidden) &&
              sized(weights.rate, heads, hidden) && sized(weights.decay, heads, hidden) &&
              sized(weights.output, hidden, values),
          "a DeltaNet's weights have the wrong shape");
  require(setup.work.fits_input(weights.input_norm) && sized(weights.head_norm, values / heads) &&
              sized(weights.decay_bias, heads) && sized(weights.decay_scale, heads),
          "a layer's norms have the wrong size");
  return std::make_unique<DeltaNet>(weights, setup);
}

}  // namespace forerun
