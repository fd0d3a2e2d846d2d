#include "router.h"

#include "../elementary.h"

namespace forerun {

void route(const Routing& routing, float* scores, int experts, Choice* choices) {
  if (routing.sigmoid) {
    for (int i = 0; i < experts; ++i) scores[i] = 1 / (1 + portable_exp(-scores[i]));
  }
  // Insertion sort, best first. Even with NaN scores, the chosen experts are distinct.
  const int chosen = routing.chosen;
  for (int expert = 0; expert < experts; ++expert) {
    const float rank =
        scores[expert] + (routing.choice_bias.empty() ? 0 : routing.choice_bias[expert]);
    int index = smaller(expert, chosen);
    for (; index > 0 && rank > choices[index - 1].weight; --index) {
      if (index < chosen) choices[index] = choices[index - 1];
    }
    if (index < chosen) choices[index] = {expert, rank};
  }
  const float peak = routing.sigmoid ? 0 : *std::max_element(scores, scores + experts);
  std::sort(choices, choices + chosen,
            [](const Choice& a, const Choice& b) { return a.expert < b.expert; });

  const auto weight_of = [&](int expert) {
    return routing.sigmoid ? scores[expert] : portable_exp(scores[expert] - peak);
  };
  float total = 0;
  if (routing.normalised) {
    for (int i = 0; i < chosen; ++i) total += weight_of(choices[i].expert);
    if (routing.sigmoid) total += 1e-6f;
  } else if (routing.sigmoid) {
    total = 1;
  } else {
    for (int expert = 0; expert < experts; ++expert) total += weight_of(expert);
  }
  for (int i = 0; i < chosen; ++i) {
    const int expert = choices[i].expert;
    choices[i].weight = weight_of(expert) / total * routing.scale *
                        (routing.expert_scales.empty() ? 1 : routing.expert_scales[expert]);
  }
}

}  // namespace forerun
