// Validates the token trees of one pass, and flattens them into rows with positions and KV slots.
#pragma once

#include <vector>

#include "kernels.h"

namespace forerun {

class RecurrentState;

// A tree of tokens that continues one sequence. Node i lives in slot start + i.
struct Segment {
  std::vector<int> tokens;
  std::vector<int> parents;  // an earlier node, or -1 to follow the sequence directly
  std::vector<int> pages;
  int start;                        // committed tokens, which fill slots 0 to start - 1
  int cached;                       // leading nodes that an earlier pass computed
  int outputs;                      // trailing nodes whose logits are wanted
  RecurrentState* state = nullptr;  // null if the model has no recurrent state
};

// One token that the pass computes.
struct Row {
  int token;
  int position;
  int slot;
  int linear_end;           // below this position, slot == position
  std::vector<int> branch;  // slots of the later positions, ending with this row's
  const int* pages;
  int tree_start, tree_end;  // the slots of its segment's nodes
  const int* parents;        // the parent of each of those nodes
  RecurrentState* state;

  int node() const { return slot - tree_start; }
  // The slot that holds this row's own position, or an earlier one on its path.
  int slot_of(int earlier) const {
    return earlier < linear_end ? earlier : branch[earlier - linear_end];
  }
};

struct Limits {
  int vocabulary;
  int context;
  int pages;
  // A model that borrows another's KV writes no slots, and all its rows are at position `start`.
  bool borrows_kv = false;
};

void check_pages(const std::vector<int>& pages, int available);

// The rows of one pass. The segments must outlive the batch.
struct Batch {
  Batch(const std::vector<Segment>& segments, const Limits& limits);

  // The row of a segment's first uncached node.
  int first_row(int segment) const { return segment ? segment_ends[segment - 1] : 0; }

  const std::vector<Segment>& segments;
  std::vector<Row> rows;
  std::vector<int> segment_ends;  // one past each segment's last row
  std::vector<int> output_rows;
  int max_slots = 0, max_nodes = 0;
};

}  // namespace forerun
