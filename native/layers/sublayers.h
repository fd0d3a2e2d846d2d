// The interfaces of sublayers. A layer is a mixer, through which a row sees earlier tokens, and
// then feed-forwards. Each sublayer reads the residual and adds its result to it.
#pragma once

#include "../require.h"
#include "../recurrent_state.h"
#include "workspace.h"

namespace forerun {

// Where an attention layer keeps its KV: in a share of every page, or in the recurrent state.
struct KvLocation {
  KvCache share = {};
  int window = 0;  // nonzero if the KV is in the recurrent state, under `layer`
  int layer = 0;
};

// The parts of the model that a layer needs while it is built.
struct LayerSetup {
  Workspace& work;
  KvMemory* kv;                           // null if the model borrows another's KV
  std::vector<KvLocation>& kv_locations;  // by layer: the model's own so far, or the lender's
  int layer;
};

// A part of the model that may own a part of each sequence's recurrent state.
class Stateful {
 public:
  virtual ~Stateful() = default;

  virtual StateShape state_shape() const { return {}; }
  // Applies the pending tokens to the recurrent state, as the next pass would.
  virtual void settle(LayerState& state) { state.history.settle(); }
};

// A token mixer, such as attention. A pass calls `store`, `mix` and `project` in turn. In the last
// layers the pass skips what no output row depends on: `mix` and `project`, or the other rows'
// projection.
class Mixer : public Stateful {
 public:
  // Whether `store` writes KV or recurrent state that later tokens need.
  virtual bool writes_cache() const { return true; }

  // Records every row in the cache of its sequence.
  virtual void store() = 0;
  virtual RowBuffer& mix() = 0;
  virtual void project() = 0;

  // Stores the KV of context rows, which have no queries, from the workspace's `normalised` as it
  // is.
  virtual void store_context() { require(false, "only attention has a context"); }

  // Copies slot sources[i] to slot first + i, in order. The caller has checked the slots.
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
