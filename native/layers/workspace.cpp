#include "workspace.h"

#include <algorithm>
#include <cmath>

namespace forerun {

Workspace::Workspace(int hidden, float epsilon, const Kernels& kernels, Pool& pool)
    : hidden(hidden),
      epsilon(epsilon),
      kernels(kernels),
      pool(pool),
      residual(buffer("residual", hidden)),
      normalised(buffer("normalised", hidden)),
      branch(buffer("branch", hidden)),
      inputs(kernels),
      inner_inputs(kernels),
      scratch(pool.threads()) {}

Rows& Workspace::buffer(const std::string& name, int width) {
  return buffers_.try_emplace({name, width}, width).first->second;
}

Rotation& Workspace::rotation(const Rope& rope) {
  for (Rotation& known : rotations_) {
    if (known.rope.frequencies == rope.frequencies && known.rope.magnitude == rope.magnitude) {
      return known;
    }
  }
  const int pairs = int(rope.frequencies.size());
  return rotations_.emplace_back(Rotation{rope, Rows(pairs), Rows(pairs)});
}

void Workspace::begin(const Batch& new_batch, const float* new_states) {
  batch = &new_batch;
  states = new_states;
  rows = int(batch->rows.size());
  for (auto& named : buffers_) named.second.reserve(rows);
  for (Rotation& rotation : rotations_) {
    rotation.cos.reserve(rows);
    rotation.sin.reserve(rows);
  }
}

void Workspace::set_angles(int row) {
  for (auto& [rope, cos, sin] : rotations_) {
    for (size_t pair = 0; pair < rope.frequencies.size(); ++pair) {
      const float angle = float(batch->rows[row].position) * rope.frequencies[pair];
      cos[row][pair] = std::cos(angle) * rope.magnitude;
      sin[row][pair] = std::sin(angle) * rope.magnitude;
    }
  }
}

void Workspace::normalise(const Norm& weights, std::initializer_list<const Matrix*> readers) {
  inputs.reset(rows, readers);
  pool.run(rows, [&](int row, int) {
    kernels.rms_norm(residual[row], weights.data(), hidden, epsilon, normalised[row]);
    inputs.set_row(row, normalised[row]);
  });
}

void Workspace::add_to_residual(const Matrix& matrix, const Inputs& from, const Norm& norm) {
  Rows& out = norm.empty() ? residual : branch;
  pool.run(output_groups(matrix), [&](int group, int) {
    from.multiply(matrix, group, out[0], out.stride(), norm.empty());
  });
  if (norm.empty()) return;
  pool.run(rows, [&](int row, int) {
    kernels.rms_norm(branch[row], norm.data(), hidden, epsilon, normalised[row]);
    for (int i = 0; i < hidden; ++i) residual[row][i] += normalised[row][i];
  });
}

void Workspace::keep_output_rows(Rows& mixed) {
  rows = 0;
  for (int row : batch->output_rows) {
    if (row != rows) {
      std::copy_n(residual[row], residual.stride(), residual[rows]);
      std::copy_n(mixed[row], mixed.stride(), mixed[rows]);
    }
    ++rows;
  }
}

}  // namespace forerun
