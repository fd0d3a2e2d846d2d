// The rows of one pass: checked, and given their positions and slots.
#pragma once

#include <vector>

#include "kernels.h"

namespace forerun {

class State;

// A tree of tokens that continues one sequence. Node i lives in slot start + i.
struct Segment {
  std::vector<int> tokens;
  std::vector<int> parents;  // an earlier node, or -1 to follow the sequence directly
  std::vector<int> pages;
  int start;               // tokens of the sequence that are already cached, in line
  int cached;              // leading nodes that an earlier pass computed
  int outputs;             // trailing nodes whose logits are wanted
  State* state = nullptr;  // if the model keeps one for each sequence
};

struct Row {
  int token;
  int position;
  int slot;
  int in_line;              // positions before this one are in the slot of the same number
  std::vector<int> branch;  // the slots of the others, this row's own last
  const int* pages;
  int tree_start, tree_end;  // the slots of its segment's nodes
  const int* parents;        // of those nodes
  State* state;

  int node() const { return slot - tree_start; }
  // Of a position up to its own.
  int slot_of(int earlier) const { return earlier < in_line ? earlier : branch[earlier - in_line]; }
};

struct Limits {
  int vocabulary;
  int context;
  int pages;
  // A model that only reads another's KV has no slots. Each row stands where the tree begins.
  bool reads_only = false;
};

void check_pages(const std::vector<int>& pages, int available);

// The segments must outlive the batch.
struct Batch {
  Batch(const std::vector<Segment>& segments, const Limits& limits);

  // Of the first node of a segment that the pass computes.
  int first_row(int segment) const { return segment ? segment_ends[segment - 1] : 0; }

  const std::vector<Segment>& segments;
  std::vector<Row> rows;
  std::vector<int> segment_ends;  // one past each segment's last row
  std::vector<int> output_rows;
  int most_slots = 0, most_nodes = 0;
};

}  // namespace forerun
