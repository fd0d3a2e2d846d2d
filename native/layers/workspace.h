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

// The cosines and sines of one RoPE, for each row of the pass.
struct RopeTable {
  Rope rope;
  RowBuffer cos, sin;
};

// The optional norm and the scale that a sublayer's result gets before it is added to the residual.
struct ResidualAdd {
  Norm norm = {};
  float scale = 1;
};

// One of several products of the same inputs. A matrix that is absent has no outputs.
struct Projection {
  const Matrix& matrix;
  RowBuffer& out;
};

inline void add_scaled(const float* __restrict values, float scale, int size,
                       float* __restrict sums) {
  for (int i = 0; i < size; ++i) sums[i] += scale * values[i];
}

class Workspace {
  std::map<std::tuple<std::string, int, int>, RowBuffer> buffers_;
  std::deque<RopeTable> rope_tables_;

 public:
  Workspace(int hidden, int stream_count, float epsilon, const Kernels& kernels, Pool& pool);
  Workspace(const Workspace&) = delete;

  // Layers that ask for the same name and size share one buffer, which then stays in the CPU's
  // cache.
  RowBuffer& buffer(const std::string& name, int width, int rows_per_token = 1);
  RopeTable& rope_table(const Rope& rope);

  void begin(const Batch& batch, const float* hidden_states);
  void set_angles(int row);

  // Fills `normalised` from the residual, and prepares it as `inputs` for the readers. Where there
  // are streams, a gate has already filled `normalised`, and a sublayer has no input norm.
  void normalise(const Norm& weights, Readers readers);
  bool fits_input(const Norm& norm) const {
    return norm.size() == size_t(stream_count ? 0 : hidden);
  }
  void prepare(RowBuffer& from, Readers readers);
  // Multiplies `inputs` by each matrix, in one job of the pool.
  void project(std::initializer_list<Projection> projections);

  // Adds the product of `matrix` and `from` to the residual. Overwrites `inputs`.
  void add_to_residual(const Matrix& matrix, RowBuffer& from, const ResidualAdd& residual_add);
  // Adds one row of `branch` to the residual.
  void add_branch(int row, const ResidualAdd& residual_add);
  void apply_norm(const Norm& norm, const float* values, float* out) const {
    kernels.rms_norm(values, norm.data(), int(norm.size()), epsilon, out);
  }
  // RMS-normalises at most kMaxHeadDim values in place. They need no zero padding.
  void norm_head(const Norm& norm, float* head, float epsilon) const;

  // Drops all but the output rows from the residual and from `mixed`, for the rest of the pass.
  void keep_output_rows(RowBuffer* mixed);
  // A row's index in the batch, which differs from `row` after keep_output_rows.
  int origin(int row) const { return only_output_rows_ ? batch->output_rows[row] : row; }

  int stream_width() const { return stream_count * hidden; }
  float* streams_of(int row) { return streams_[origin(row)]; }
  void norm_streams(const Norm& norm, const float* values, float* out) const;

  void reserve_scratch(size_t floats);

  const int hidden;
  const int stream_count;  // 0 for a model with an ordinary residual
  const float epsilon;
  const Kernels& kernels;
  Pool& pool;

  const Batch* batch = nullptr;
  const float* hidden_states = nullptr;  // a draft head's input, `hidden` floats for each row
  int rows = 0;
  RowBuffer &residual, &normalised, &branch;
  MatmulInputs inputs, expert_inputs;
  std::vector<std::vector<CacheLine>> scratch;  // one for each thread
  std::vector<std::vector<uint8_t>> masked;     // an indexer's mask for each row
  AttentionPlan attention;

 private:
  RowBuffer& streams_;
  bool only_output_rows_ = false;
};

}  // namespace forerun
