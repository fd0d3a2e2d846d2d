// Chooses a row's experts from its scores.
#pragma once

#include "workspace.h"

namespace forerun {

struct Routing {
  int chosen;
  bool sigmoid;     // or else a softmax over all experts
  bool normalised;  // the weights of the chosen add up to one
  float scale = 1;
  Values choice_bias = {};  // it decides who is chosen, but not their weights
  Values expert_scales = {};
};

struct Choice {
  int expert;
  float weight;
};

// Writes `chosen` choices, by ascending expert. The lower of two equals wins. It spoils `scores`.
void route(const Routing& routing, float* scores, int experts, Choice* choices);

}  // namespace forerun
