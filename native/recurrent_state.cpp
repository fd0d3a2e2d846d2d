#include "recurrent_state.h"

#include <tuple>

#include "require.h"

namespace forerun {
namespace {

// Capacity for this many rows is kept between passes. The excess after a prefill is freed.
constexpr int kRetainedRows = 16;

void resize(std::vector<float>& values, size_t size, int width) {
  values.resize(size);
  if (values.capacity() > 2 * std::max(size, size_t(kRetainedRows) * width)) values.shrink_to_fit();
}

}  // namespace

bool StateShape::operator==(const StateShape& other) const {
  const auto fields = [](const StateShape& of) {
    return std::tie(of.history_width, of.history_rows, of.matrix_floats, of.kv_heads, of.head_dim,
                    of.window);
  };
  return fields(*this) == fields(other);
}

size_t StateShape::bytes() const {
  const size_t floats = size_t(history_rows + kRetainedRows) * history_width + matrix_floats;
  // The spare pages are for a prefill chunk, which takes two, and for the window's partly used
  // ends.
  const size_t pages = ceil_div(window, kPageSlots) + 3;
  return floats * sizeof(float) + pages * KvCache::page_bytes(kv_heads, head_dim);
}

void TokenHistory::resize_tree(int nodes) { resize(tree_, size_t(nodes) * width_, width_); }

void TokenHistory::commit(const std::vector<int>& path) {
  for (int node : path) committed_.insert(committed_.end(), row(node), row(node) + width_);
  resize_tree(0);
}

void TokenHistory::settle() {
  committed_.erase(committed_.begin(), committed_.end() - size_t(rows_) * width_);
  resize(committed_, committed_.size(), width_);
}

size_t WindowPages::page_lines() const {
  return KvCache::page_bytes(shape_.kv_heads, shape_.head_dim) / sizeof(CacheLine);
}

size_t WindowPages::first_visible_page(int position) const {
  return larger(position + 1 - shape_.window, 0) / kPageSlots;
}

void WindowPages::skip_to(int length) {
  if (!shape_.window) return;
  table_.resize(oldest_ = first_visible_page(length));
  slide(length, length);
}

void WindowPages::add_pieces(int length, std::vector<StatePiece>& pieces) {
  if (!shape_.window) return;
  for (int index = int(first_visible_page(length)); index < ceil_div(length, kPageSlots); ++index) {
    pieces.push_back({&memory_[table_[index] * page_lines()], page_lines() * sizeof(CacheLine)});
  }
}

void WindowPages::slide(int start, int end) {
  if (!shape_.window) return;
  while (oldest_ < first_visible_page(start)) spare_.push_back(table_[oldest_++]);
  const int lacking = ceil_div(end, kPageSlots) - int(table_.size());
  const int held = int(memory_.size() / page_lines()), more = lacking - int(spare_.size());
  if (more > 0) {
    // Doubling would overshoot the window, and growing by a page would copy too often.
    const int room =
        larger(held + more, smaller(2 * held, ceil_div(shape_.window, kPageSlots) + 3));
    if (memory_.capacity() < (held + more) * page_lines()) memory_.reserve(room * page_lines());
    memory_.resize((held + more) * page_lines());
    for (int page = held; page < held + more; ++page) spare_.push_back(page);
  }
  for (int i = 0; i < lacking; ++i) {
    table_.push_back(spare_.back());
    spare_.pop_back();
  }
}

void WindowPages::commit(int start, const std::vector<int>& path) {
  if (!shape_.window) return;
  std::vector<int> sources = path;
  for (int& source : sources) source += start;
  cache().move(table_, sources, start);
}

KvCache WindowPages::cache() {
  return {reinterpret_cast<uint8_t*>(memory_.data()), page_lines() * sizeof(CacheLine),
          shape_.kv_heads, shape_.head_dim};
}

RecurrentState::RecurrentState(const std::vector<StateShape>& shapes, int length)
    : shapes_(shapes), layers_(shapes.begin(), shapes.end()), length_(length) {
  require(length >= 0, "a state's length cannot be negative");
  for (LayerState& layer : layers_) layer.window.skip_to(length);
}

std::vector<StatePiece> RecurrentState::pieces() {
  std::vector<StatePiece> pieces;
  for (LayerState& layer : layers_) {
    require(!layer.history.pending(), "the state is not settled");
    pieces.push_back(layer.history.piece());
    pieces.push_back({layer.matrix.data(), layer.matrix.size() * sizeof(CacheLine)});
    layer.window.add_pieces(length_, pieces);
  }
  return pieces;
}

void RecurrentState::begin(const std::vector<int>& parents, int cached) {
  require(size_t(cached) <= parents_.size() &&
              std::equal(parents.begin(), parents.begin() + cached, parents_.begin()),
          "the cached nodes are not those of the last pass");
  parents_.resize(cached);
  recent_ = 0;
  for (LayerState& layer : layers_) {
    layer.history.resize_tree(int(parents.size()));
    layer.window.slide(length_, length_ + int(parents.size()));
  }
}

void RecurrentState::commit(const std::vector<int>& path) {
  int parent = -1;
  for (int node : path) {
    require(node >= 0 && size_t(node) < parents_.size() && parents_[node] == parent,
            "only a path through the last pass can be committed");
    parent = node;
  }
  for (LayerState& layer : layers_) {
    layer.history.commit(path);
    layer.window.commit(length_, path);
  }
  parents_.clear();
  length_ += int(path.size());
  recent_ += int(path.size());
}

void RecurrentState::rewind(int tokens) {
  require(tokens >= 0 && tokens <= recent_, "a state can only go back to its last pass");
  for (LayerState& layer : layers_) {
    layer.history.resize_tree(0);
    layer.history.rewind(tokens);
  }
  parents_.clear();
  length_ -= tokens;
  recent_ = 0;
}

}  // namespace forerun
