#include "gated_mlp.h"

#include "../require.h"

namespace forerun {
namespace {

class GatedMlp : public FeedForward {
 public:
  GatedMlp(const GatedMlpWeights& weights, Workspace& work)
      : weights_(weights),
        work_(work),
        gate_(work.buffer("gate", weights.gate.outputs)),
        up_(work.buffer("up", weights.gate.outputs)) {}

  void forward() override {
    work_.normalise(weights_.input_norm, {&weights_.gate, &weights_.up});
    work_.inner_inputs.reset(work_.rows, {&weights_.down});
    const auto activate = weights_.gelu ? work_.kernels.geglu : work_.kernels.swiglu;
    work_.pool.run(output_groups(weights_.gate), [&](int group, int) {
      work_.inputs.multiply(weights_.gate, group, gate_[0], gate_.stride());
      work_.inputs.multiply(weights_.up, group, up_[0], up_.stride());
      for (int row = 0; row < work_.rows; ++row) {
        activate(gate_[row] + group * kGroup, up_[row] + group * kGroup, kGroup);
        work_.inner_inputs.set_groups(row, gate_[row], group, 1);
      }
    });
    work_.add_to_residual(weights_.down, work_.inner_inputs, weights_.output_norm);
  }

 private:
  const GatedMlpWeights weights_;
  Workspace& work_;
  Rows &gate_, &up_;
};

}  // namespace

std::unique_ptr<FeedForward> build(const GatedMlpWeights& weights, Workspace& work) {
  const int hidden = work.hidden, wide = weights.gate.outputs;
  require(sized(weights.gate, wide, hidden) && sized(weights.up, wide, hidden) &&
              sized(weights.down, hidden, wide),
          "a layer's MLP weights have the wrong shape");
  require(int(weights.input_norm.size()) == hidden && absent_or_sized(weights.output_norm, hidden),
          "a layer's norms have the wrong size");
  return std::make_unique<GatedMlp>(weights, work);
}

}  // namespace forerun
