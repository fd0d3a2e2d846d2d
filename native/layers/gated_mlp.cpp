#include "gated_mlp.h"

namespace forerun {

GatedMlp::GatedMlp(const GatedMlpWeights& weights, Workspace& work)
    : weights_(weights), work_(work), gate_(work.buffer("gate", weights.gate.outputs)) {
  const int hidden = work.hidden, intermediate = weights.gate.outputs;
  require(sized(weights.gate, intermediate, hidden) && sized(weights.up, intermediate, hidden) &&
              sized(weights.down, hidden, intermediate),
          "a layer's MLP weights have the wrong shape");
  require(work.fits_input(weights.input_norm) && absent_or_sized(weights.residual_add.norm, hidden),
          "a layer's norms have the wrong size");
  if (weights.convolution.projection.outputs) convolution_.emplace(weights.convolution, work);
}

void GatedMlp::forward() {
  if (convolution_) {
    convolution_->normalise(weights_.input_norm, {&weights_.gate, &weights_.up});
    return convolution_->add_to_residual(weights_.down, project_up());
  }
  work_.normalise(weights_.input_norm, {&weights_.gate, &weights_.up});
  work_.add_to_residual(weights_.down, project_up(), weights_.residual_add);
}

RowBuffer& GatedMlp::project_up() {
  work_.reserve_scratch(MatmulInputs::gated_scratch_floats(work_.rows));
  work_.pool.run(output_groups(weights_.gate), [&](int group, int thread) {
    work_.inputs.multiply_gated(weights_.gate, weights_.up, weights_.activation, group, gate_[0],
                                gate_.stride(), floats_of(work_.scratch[thread]));
  });
  return gate_;
}

}  // namespace forerun
