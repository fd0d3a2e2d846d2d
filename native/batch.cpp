#include "batch.h"

#include <algorithm>

#include "require.h"

namespace forerun {
namespace {

void check(const Segment& segment, const Limits& limits) {
  require(segment.tokens.size() <= kMaxRows, "a tree has more than 4096 nodes");
  const int nodes = int(segment.tokens.size());
  require(segment.parents.size() == segment.tokens.size(), "each token needs one parent");
  require(segment.cached >= 0 && segment.cached < nodes, "a tree needs a node to compute");
  require(segment.outputs >= 0 && segment.outputs <= nodes - segment.cached,
          "logits are wanted for rows that are not computed");
  require(segment.start >= 0 && segment.start < limits.context, "start is outside the context");
  require(size_t(segment.start + nodes * !limits.borrows_kv) <= segment.pages.size() * kPageSlots,
          "the pages do not hold the tree");
  check_pages(segment.pages, limits.pages);
  for (int node = 0; node < nodes; ++node) {
    require(segment.tokens[node] >= 0 && segment.tokens[node] < limits.vocabulary,
            "a token id is outside the vocabulary");
    require(segment.parents[node] >= -1 && segment.parents[node] < node,
            "a parent must come before its child");
  }
}

}  // namespace

void check_pages(const std::vector<int>& pages, int available) {
  for (int page : pages) require(page >= 0 && page < available, "a page id is outside the cache");
}

Batch::Batch(const std::vector<Segment>& segments, const Limits& limits) : segments(segments) {
  require(!segments.empty(), "a pass needs at least one tree");
  for (const Segment& segment : segments) {
    check(segment, limits);
    const int nodes = int(segment.tokens.size());
    require(rows.size() + nodes - segment.cached <= kMaxRows, "a pass has more than 4096 rows");
    std::vector<int> depths(nodes);
    for (int node = 0; node < nodes; ++node) {
      const int parent = segment.parents[node];
      depths[node] = parent < 0 ? 0 : depths[parent] + 1;
      if (node < segment.cached) continue;

      Row row = {segment.tokens[node],
                 segment.start + depths[node] * !limits.borrows_kv,
                 segment.start + node,
                 0,
                 {},
                 segment.pages.data(),
                 segment.start,
                 segment.start + nodes * !limits.borrows_kv,
                 segment.parents.data(),
                 segment.state};
      require(row.position < limits.context, "a position is outside the context");
      // A node whose depth equals its index has every earlier node as an ancestor.
      int ancestor = node;
      for (; ancestor >= 0 && depths[ancestor] != ancestor; ancestor = segment.parents[ancestor]) {
        row.branch.push_back(segment.start + ancestor);
      }
      std::reverse(row.branch.begin(), row.branch.end());
      row.linear_end = segment.start + ancestor + 1;
      if (node >= nodes - segment.outputs) output_rows.push_back(int(rows.size()));
      rows.push_back(std::move(row));
    }
    segment_ends.push_back(int(rows.size()));
    max_slots = larger(max_slots, segment.start + nodes);
    max_nodes = larger(max_nodes, nodes);
  }
}

}  // namespace forerun
