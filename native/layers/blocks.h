// A layer is a mixer, through which a row sees earlier ones, and then feed-forward blocks.
// Each reads the residual and adds its result to it.
#pragma once

#include "../require.h"
#include "../state.h"
#include "workspace.h"

namespace forerun {

// Where a layer of attention keeps its KV: in a share of every page, or in each sequence's state.
struct KvPlace {
  KvCache share = {};
  int window = 0;  // if it is in the state, under this layer
  int layer = 0;
};

// What a mixer is built into.
struct Site {
  Workspace& work;
  KvMemory* kv;                  // none if the model only reads another's
  std::vector<KvPlace>& places;  // by layer: the model's own so far, or all of the other's
  int layer;
};

// What may keep something in each sequence's state.
class Stateful {
 public:
  virtual ~Stateful() = default;

  virtual StateShape state_shape() const { return {}; }
  // Takes in what a state has pending, as the next pass would.
  virtual void settle(LayerState& state) { state.trail.settle(); }
};

// A pass calls `store`, `mix` and `project` in turn. In the last layers it leaves out what no
// output row depends on: the two later steps, or the other rows' projection.
class Mixer : public Stateful {
 public:
  // Whether later tokens need anything of it.
  virtual bool remembers() const { return true; }

  // Records every row in the cache of its sequence.
  virtual void store() = 0;
  virtual Rows& mix() = 0;
  virtual void project() = 0;

  // Records rows that are only to be seen, from the workspace's `normalised` as it stands.
  virtual void store_context() { require(false, "only attention has a context"); }

  // Copies slot sources[i] to slot first + i, in order. The caller has checked them.
  virtual void move(const std::vector<int>&, const std::vector<int>&, int) {}
};

class FeedForward {
 public:
  virtual ~FeedForward() = default;

  virtual void forward() = 0;
};

inline bool sized(const Matrix& matrix, int outputs, int inputs, int count = 1) {
  return matrix.outputs == outputs && matrix.inputs == inputs && matrix.count == count;
}

inline bool sized(const Values& values, size_t size) { return values.size() == size; }

inline bool absent_or_sized(const Values& values, size_t size) {
  return values.empty() || sized(values, size);
}

}  // namespace forerun
