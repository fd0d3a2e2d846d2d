#include "workspace.h"

#include <algorithm>
#include <cmath>

namespace forerun {

void Rope::angles(int position, float* cos, float* sin) const {
  for (size_t pair = 0; pair < frequencies.size(); ++pair) {
    const float angle = float(position) * frequencies[pair];
    cos[pair] = std::cos(angle) * magnitude;
    sin[pair] = std::sin(angle) * magnitude;
  }
}

Workspace::Workspace(int hidden, int stream_count, float epsilon, const Kernels& kernels,
                     Pool& pool)
    : hidden(hidden),
      stream_count(stream_count),
      epsilon(epsilon),
      kernels(kernels),
      pool(pool),
      residual(buffer("residual", hidden)),
      normalised(buffer("normalised", hidden)),
      branch(buffer("branch", hidden)),
      inputs(kernels),
      expert_inputs(kernels),
      scratch(pool.threads()),
      streams_(buffer("streams", stream_width())) {}

Rows& Workspace::buffer(const std::string& name, int width, int for_each_row) {
  return buffers_.try_emplace({name, width, for_each_row}, width).first->second;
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
  narrowed_ = false;
  for (auto& [key, buffer] : buffers_) buffer.reserve(rows * std::get<2>(key));
  for (Rotation& rotation : rotations_) {
    rotation.cos.reserve(rows);
    rotation.sin.reserve(rows);
  }
}

void Workspace::set_angles(int row) {
  for (auto& [rope, cos, sin] : rotations_)
    rope.angles(batch->rows[row].position, cos[row], sin[row]);
}

void Workspace::normalise(const Norm& weights, Readers readers) {
  if (stream_count) return prepare(normalised, readers);
  inputs.reset(rows, readers);
  pool.run(rows, [&](int row, int) {
    apply_norm(weights, residual[row], normalised[row]);
    inputs.set_row(row, normalised[row]);
  });
}

void Workspace::prepare(Rows& from, Readers readers) {
  inputs.reset(rows, readers);
  pool.run(rows, [&](int row, int) { inputs.set_row(row, from[row]); });
}

void Workspace::project(std::initializer_list<Projection> projections) {
  int groups = 0;
  for (const Projection& one : projections) groups += output_groups(one.matrix);
  pool.run(groups, [&](int group, int) {
    const Projection* one = projections.begin();
    while (group >= output_groups(one->matrix)) group -= output_groups(one++->matrix);
    inputs.multiply(one->matrix, group, one->out[0], one->out.stride());
  });
}

void Workspace::add_to_residual(const Matrix& matrix, Rows& from, const Joining& joining) {
  prepare(from, {&matrix});
  const bool direct = joining.norm.empty() && joining.scale == 1;
  Rows& out = direct ? residual : branch;
  pool.run(output_groups(matrix),
           [&](int group, int) { inputs.multiply(matrix, group, out[0], out.stride(), direct); });
  if (!direct) pool.run(rows, [&](int row, int) { join(row, joining); });
}

void Workspace::join(int row, const Joining& joining) {
  if (!joining.norm.empty()) apply_norm(joining.norm, branch[row], normalised[row]);
  const float* result = joining.norm.empty() ? branch[row] : normalised[row];
  add_scaled(result, joining.scale, hidden, residual[row]);
}

void Workspace::norm_head(const Norm& norm, float* head, float its_epsilon) const {
  const int size = int(norm.size());
  float alone[kMaxHeadDim];
  std::fill(std::copy_n(head, size, alone), alone + padded(size), 0.0f);
  kernels.rms_norm(alone, norm.data(), size, its_epsilon, head);
}

void Workspace::norm_streams(const Norm& norm, const float* values, float* out) const {
  for (int first = 0; first < stream_width(); first += hidden) {
    kernels.rms_norm(values + first, &norm[first], hidden, epsilon, out + first);
  }
}

void Workspace::keep_output_rows(Rows* mixed) {
  rows = 0;
  narrowed_ = true;
  for (int row : batch->output_rows) {
    for (Rows* buffer : {&residual, mixed}) {
      if (buffer && row != rows) std::copy_n((*buffer)[row], buffer->stride(), (*buffer)[rows]);
    }
    ++rows;
  }
}

void Workspace::reserve_scratch(size_t floats) {
  for (std::vector<CacheLine>& lines : scratch) {
    if (lines.size() * kLanes < floats) lines.resize(floats / kLanes + 1);
  }
}

}  // namespace forerun
