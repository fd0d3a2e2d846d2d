// What a model's layers share during a pass: the residual, working memory, and common steps.
#pragma once

#include <deque>
#include <map>
#include <string>
#include <tuple>

#include "../batch.h"
#include "../buffers.h"
#include "../pool.h"
#include "attention_plan.h"

namespace forerun {

using Values = std::vector<float>;  // empty where a model has none
using Norm = Values;

struct Rope {
  std::vector<float> frequencies;  // one for each pair of dimensions that turns; there may be none
  float magnitude;

  void angles(int position, float* cos, float* sin) const;
};

// The angles of one RoPE, for each row of the pass.
struct Rotation {
  Rope rope;
  Rows cos, sin;
};

// How a block's result joins the residual.
struct Joining {
  Norm norm = {};
  float scale = 1;
};

// One of several products of the same inputs. A matrix that is absent has no outputs.
struct Projection {
  const Matrix& matrix;
  Rows& out;
};

inline void add_scaled(const float* __restrict values, float scale, int size,
                       float* __restrict sums) {
  for (int i = 0; i < size; ++i) sums[i] += scale * values[i];
}

class Workspace {
  std::map<std::tuple<std::string, int, int>, Rows> buffers_;
  std::deque<Rotation> rotations_;

 public:
  Workspace(int hidden, int stream_count, float epsilon, const Kernels& kernels, Pool& pool);
  Workspace(const Workspace&) = delete;

  // Layers that ask for the same get the same one, which then stays in the processor's cache.
  Rows& buffer(const std::string& name, int width, int for_each_row = 1);
  Rotation& rotation(const Rope& rope);

  void begin(const Batch& batch, const float* states);
  void set_angles(int row);

  // Fills `normalised` from the residual, and prepares it as `inputs` for the readers. Where
  // there are streams, a gate has filled it, and a block has no input norm.
  void normalise(const Norm& weights, Readers readers);
  bool fits_input(const Norm& norm) const {
    return norm.size() == size_t(stream_count ? 0 : hidden);
  }
  void prepare(Rows& from, Readers readers);
  // Of `inputs`.
  void project(std::initializer_list<Projection> projections);

  // Of `from`, which takes the place of `inputs`.
  void add_to_residual(const Matrix& matrix, Rows& from, const Joining& joining);
  // The same for one row of `branch`.
  void join(int row, const Joining& joining);
  void apply_norm(const Norm& norm, const float* values, float* out) const {
    kernels.rms_norm(values, norm.data(), int(norm.size()), epsilon, out);
  }
  // In place, for at most kMaxHeadDim values that need not be followed by zeros.
  void norm_head(const Norm& norm, float* head, float epsilon) const;

  // From here on the pass has only its output rows, in the residual and in `mixed`.
  void keep_output_rows(Rows* mixed);
  // A row's number in the batch.
  int origin(int row) const { return narrowed_ ? batch->output_rows[row] : row; }

  int stream_width() const { return stream_count * hidden; }
  float* streams_of(int row) { return streams_[origin(row)]; }
  void norm_streams(const Norm& norm, const float* values, float* out) const;

  void reserve_scratch(size_t floats);

  const int hidden;
  const int stream_count;  // 0 where the residual is the only one
  const float epsilon;
  const Kernels& kernels;
  Pool& pool;

  const Batch* batch = nullptr;
  const float* states = nullptr;  // of a head: one for each row, `hidden` floats apart
  int rows = 0;
  Rows &residual, &normalised, &branch;
  Inputs inputs, expert_inputs;
  std::vector<std::vector<CacheLine>> scratch;  // one for each thread
  std::vector<std::vector<uint8_t>> unseen;     // an indexer's choice for each row
  AttentionPlan attention;

 private:
  Rows& streams_;
  bool narrowed_ = false;
};

}  // namespace forerun
