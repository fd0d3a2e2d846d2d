// A layer is two blocks: a mixer, through which a row sees earlier ones, and a feed-forward.
// Each reads the residual and adds its result to it.
#pragma once

#include "workspace.h"

namespace forerun {

// A pass calls `store`, `mix` and `project` in turn. In the last layer it leaves out what no output
// row depends on: the two later steps, or the other rows' projection.
class Mixer {
 public:
  virtual ~Mixer() = default;

  // Records every row in the cache of its sequence.
  virtual void store() = 0;
  virtual Rows& mix() = 0;
  virtual void project() = 0;

  // Records rows that are only to be seen, from the workspace's `normalised` as it stands.
  virtual void store_context() = 0;

  // Copies slot sources[i] to slot first + i, in order. The caller has checked them.
  virtual void move(const std::vector<int>& pages, const std::vector<int>& sources, int first) = 0;
};

class FeedForward {
 public:
  virtual ~FeedForward() = default;

  virtual void forward() = 0;
};

inline bool sized(const Matrix& matrix, int outputs, int inputs) {
  return matrix.outputs == outputs && matrix.inputs == inputs;
}

inline bool absent_or_sized(const Norm& norm, int size) {
  return norm.empty() || int(norm.size()) == size;
}

}  // namespace forerun
