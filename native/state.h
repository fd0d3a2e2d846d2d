// What a sequence keeps outside its KV pages: recurrent states, and the KV of sliding windows.
//
// A pass only adds a tree of guesses to it. A commit then keeps one path, as it does in the pages.
#pragma once

#include <vector>

#include "buffers.h"
#include "kv_cache.h"

namespace forerun {

// One layer's needs. Most layers have none.
struct StateShape {
  int trail_width = 0;  // floats that each token leaves
  int trail_rows = 0;   // how many tokens back those are read
  size_t matrix_floats = 0;
  int kv_heads = 0, head_dim = 0, window = 0;

  bool operator==(const StateShape& other) const;
  // Between passes of a few rows.
  size_t bytes() const;
};

// Some bytes of a state.
struct Piece {
  void* data;
  size_t bytes;
};

// A row of floats for each of the latest tokens, and for each node of the tree.
//
// Committed rows stay `pending` until the layer settles them, which for a DeltaNet means taking
// them into its matrix. It does so in the next pass, which reads the matrix anyway.
class Trail {
 public:
  Trail(int width, int rows) : width_(width), rows_(rows), line_(size_t(rows) * width) {}

  int pending() const { return width_ ? int(line_.size() / width_) - rows_ : 0; }

  // Node -1 is the last committed token, -2 the one before, and so on. Before the first are zeros.
  float* row(int node) {
    return (node < 0 ? line_.data() + line_.size() : tree_.data()) + ptrdiff_t(node) * width_;
  }

  static int before(int node, const int* parents) { return node < 0 ? node - 1 : parents[node]; }

  void hold_tree(int nodes);
  void commit(const std::vector<int>& path);
  void settle();
  void rewind(int tokens) { line_.resize(line_.size() - size_t(tokens) * width_); }
  Piece piece() { return {line_.data(), line_.size() * sizeof(float)}; }

 private:
  int width_, rows_;
  std::vector<float> line_, tree_;
};

// The KV pages of one layer that a window can still reach. Slots are numbered as in the others.
class WindowPages {
 public:
  explicit WindowPages(const StateShape& shape) : shape_(shape) {}

  // Reuses what a token at `start` cannot see, and makes room for the slots before `end`.
  void slide(int start, int end);
  void commit(int start, const std::vector<int>& path);

  // For one that is new: makes the pages that the token at `length` sees.
  void skip_to(int length);
  // Adds those pages, in order.
  void add_pieces(int length, std::vector<Piece>& pieces);

  KvCache cache();
  const int* pages() const { return table_.data(); }

 private:
  size_t page_lines() const;
  size_t first_seen(int position) const;  // a place in the table

  StateShape shape_;
  std::vector<CacheLine> memory_;
  std::vector<int> table_, spare_;
  size_t oldest_ = 0;  // the entries before this one are stale
};

struct LayerState {
  explicit LayerState(const StateShape& shape)
      : trail(shape.trail_width, shape.trail_rows),
        matrix(shape.matrix_floats / kLanes),
        window(shape) {}

  Trail trail;
  std::vector<CacheLine> matrix;
  WindowPages window;
};

class State {
 public:
  // With a `length`, its `pieces` have to be filled.
  explicit State(const std::vector<StateShape>& shapes, int length = 0);

  const std::vector<StateShape>& shapes() const { return shapes_; }
  LayerState& layer(int index) { return layers_[index]; }
  int length() const { return length_; }
  // The tokens that have been committed since the last pass, which can still be taken back.
  int recent() const { return recent_; }

  // Before a pass. The first `cached` nodes are those of the last one.
  void begin(const std::vector<int>& parents, int cached);
  // After it, unless it was abandoned.
  void finish(const std::vector<int>& parents) { parents_ = parents; }

  void commit(const std::vector<int>& path);
  void rewind(int tokens);

  // All that later tokens depend on, of a state that is settled. Their sizes follow from `length`.
  std::vector<Piece> pieces();

 private:
  std::vector<StateShape> shapes_;
  std::vector<LayerState> layers_;
  std::vector<int> parents_;  // of the nodes that have been computed
  int length_ = 0, recent_ = 0;
};

}  // namespace forerun
