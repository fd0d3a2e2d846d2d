// What a model's layers share during a pass: the residual, working memory, and common steps.
#pragma once

#include <deque>
#include <map>
#include <string>

#include "../batch.h"
#include "../buffers.h"
#include "../pool.h"

namespace forerun {

using Norm = std::vector<float>;  // empty where a model has none

struct Rope {
  std::vector<float> frequencies;  // one for each pair of dimensions that turns; there may be none
  float magnitude;
};

// The angles of one RoPE, for each row of the pass.
struct Rotation {
  Rope rope;
  Rows cos, sin;
};

class Workspace {
  std::map<std::pair<std::string, int>, Rows> buffers_;
  std::deque<Rotation> rotations_;

 public:
  Workspace(int hidden, float epsilon, const Kernels& kernels, Pool& pool);
  Workspace(const Workspace&) = delete;

  // Layers that ask for the same get the same one, which then stays in the processor's cache.
  Rows& buffer(const std::string& name, int width);
  Rotation& rotation(const Rope& rope);

  void begin(const Batch& batch, const float* states);
  void set_angles(int row);

  // Fills `normalised` from the residual, and prepares it as `inputs` for the readers.
  void normalise(const Norm& weights, std::initializer_list<const Matrix*> readers);
  // Adds a product to the residual, through `norm` if there is one.
  void add_to_residual(const Matrix& matrix, const Inputs& from, const Norm& norm);
  // From here on the pass has only its output rows, in the residual and in `mixed`.
  void keep_output_rows(Rows& mixed);

  const int hidden;
  const float epsilon;
  const Kernels& kernels;
  Pool& pool;

  const Batch* batch = nullptr;
  const float* states = nullptr;  // of a head: one for each row, `hidden` floats apart
  int rows = 0;
  Rows &residual, &normalised, &branch;
  Inputs inputs, inner_inputs;                  // the second are written while the first are read
  std::vector<std::vector<CacheLine>> scratch;  // one for each thread
};

}  // namespace forerun
