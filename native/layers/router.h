// Chooses a row's experts from its scores.
#pragma once

#include "workspace.h"

namespace forerun {

struct Routing {
  int chosen;
  bool sigmoid;     // if false, a softmax over all experts
  bool normalised;  // the chosen experts' weights sum to one
  float scale = 1;
  Values choice_bias = {};  // affects which experts are chosen, but not their weights
  Values expert_scales = {};
};

struct Choice {
  int expert;
  float weight;
};

// Writes `chosen` choices, by ascending expert. Ties go to the lower expert. May overwrite
// `scores`.
void route(const Routing& routing, float* scores, int experts, Choice* choices);

}  // namespace forerun
