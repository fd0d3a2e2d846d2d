// A sequence's recurrent state, which is all that it keeps outside its KV pages: DeltaNet matrices,
// the inputs of convolutions, and the KV of sliding windows.
//
// A pass only adds a tree of draft tokens. A commit then keeps one path, as it does in the KV
// pages.
#pragma once

#include <vector>

#include "buffers.h"
#include "kv_cache.h"

namespace forerun {

// The sizes of one layer's recurrent state. For most layers they are all zero.
struct StateShape {
  int history_width = 0;  // floats recorded for each token
  int history_rows = 0;   // past tokens whose records are read
  size_t matrix_floats = 0;
  int kv_heads = 0, head_dim = 0, window = 0;

  bool operator==(const StateShape& other) const;
  // The memory held between decoding passes, which have only a few rows.
  size_t bytes() const;
};

// One contiguous part of a recurrent state.
struct StatePiece {
  void* data;
  size_t bytes;
};

// A row of floats for each of the latest tokens, and for each node of the tree.
//
// Committed rows stay `pending` until the layer settles them, which for a DeltaNet means applying
// them to its matrix. The layer does so in the next pass, which reads the matrix anyway.
class TokenHistory {
 public:
  TokenHistory(int width, int rows)
      : width_(width), rows_(rows), committed_(size_t(rows) * width) {}

  int pending() const { return width_ ? int(committed_.size() / width_) - rows_ : 0; }

  // Node -1 is the last committed token, -2 the one before, and so on. Rows before the sequence's
  // first token are zero.
  float* row(int node) {
    return (node < 0 ? committed_.data() + committed_.size() : tree_.data()) +
           ptrdiff_t(node) * width_;
  }

  static int parent_of(int node, const int* parents) { return node < 0 ? node - 1 : parents[node]; }

  void resize_tree(int nodes);
  void commit(const std::vector<int>& path);
  void settle();
  void rewind(int tokens) { committed_.resize(committed_.size() - size_t(tokens) * width_); }
  StatePiece piece() { return {committed_.data(), committed_.size() * sizeof(float)}; }

 private:
  int width_, rows_;
  std::vector<float> committed_, tree_;
};

// One sliding-window layer's KV pages. Slots are numbered as in the main KV cache.
class WindowPages {
 public:
  explicit WindowPages(const StateShape& shape) : shape_(shape) {}

  // Recycles the pages that a token at `start` cannot see, and makes room for slots before `end`.
  void slide(int start, int end);
  void commit(int start, const std::vector<int>& path);

  // Allocates, in a new window, the pages that the token at position `length` sees.
  void skip_to(int length);
  // Appends the pages that the token at position `length` sees, in order.
  void add_pieces(int length, std::vector<StatePiece>& pieces);

  KvCache cache();
  const int* pages() const { return table_.data(); }

 private:
  size_t page_lines() const;
  size_t first_visible_page(int position) const;  // an index into table_

  StateShape shape_;
  std::vector<CacheLine> memory_;
  std::vector<int> table_, spare_;
  size_t oldest_ = 0;  // entries of table_ before this index are stale
};

struct LayerState {
  explicit LayerState(const StateShape& shape)
      : history(shape.history_width, shape.history_rows),
        matrix(shape.matrix_floats / kLanes),
        window(shape) {}

  TokenHistory history;
  std::vector<CacheLine> matrix;
  WindowPages window;
};

class RecurrentState {
 public:
  // With a nonzero `length`, the caller must fill pieces().
  explicit RecurrentState(const std::vector<StateShape>& shapes, int length = 0);

  const std::vector<StateShape>& shapes() const { return shapes_; }
  LayerState& layer(int index) { return layers_[index]; }
  int length() const { return length_; }
  // The number of tokens committed since the last pass, which can still be rewound.
  int recent() const { return recent_; }

  // Call before a pass. The first `cached` nodes must be those of the previous pass.
  void begin(const std::vector<int>& parents, int cached);
  // Call after a pass, unless the pass was abandoned.
  void finish(const std::vector<int>& parents) { parents_ = parents; }

  void commit(const std::vector<int>& path);
  void rewind(int tokens);

  // All bytes of a settled state that later tokens depend on. Their sizes follow from length().
  std::vector<StatePiece> pieces();

 private:
  std::vector<StateShape> shapes_;
  std::vector<LayerState> layers_;
  std::vector<int> parents_;  // of the nodes that have been computed
  int length_ = 0, recent_ = 0;
};

}  // namespace forerun
