#include "router.h"

#include <cmath>

namespace forerun {

void route(const Routing& routing, float* scores, int experts, Choice* choices) {
  if (routing.sigmoid) {
    for (int i = 0; i < experts; ++i) scores[i] = 1 / (1 + std::exp(-scores[i]));
  }
  // Best first, by insertion. Even NaN leaves each place to a different expert.
  const int chosen = routing.chosen;
  for (int expert = 0; expert < experts; ++expert) {
    const float rank =
        scores[expert] + (routing.choice_bias.empty() ? 0 : routing.choice_bias[expert]);
    int place = smaller(expert, chosen);
    for (; place > 0 && rank > choices[place - 1].weight; --place) {
      if (place < chosen) choices[place] = choices[place - 1];
    }
    if (place < chosen) choices[place] = {expert, rank};
  }
  const float peak = routing.sigmoid ? 0 : *std::max_element(scores, scores + experts);
  std::sort(choices, choices + chosen,
            [](const Choice& a, const Choice& b) { return a.expert < b.expert; });

  const auto weight_of = [&](int expert) {
    return routing.sigmoid ? scores[expert] : std::exp(scores[expert] - peak);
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
