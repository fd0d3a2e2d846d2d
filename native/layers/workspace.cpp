#include "workspace.h"

#include <algorithm>

#include "../elementary.h"

namespace forerun {

void Rope::angles(int position, float* cos, float* sin) const {
  for (size_t pair = 0; pair < frequencies.size(); ++pair) {
    const float angle = float(position) * frequencies[pair];
    cos[pair] = portable_cos(angle) * magnitude;
    sin[pair] = portable_sin(angle) * magnitude;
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

RowBuffer& Workspace::buffer(const std::string& name, int width, int rows_per_token) {
  return buffers_.try_emplace({name, width, rows_per_token}, width).first->second;
}

RopeTable& Workspace::rope_table(const Rope& rope) {
  for (RopeTable& known : rope_tables_) {
    if (known.rope.frequencies == rope.frequencies && known.rope.magnitude == rope.magnitude) {
      return known;
    }
  }
  const int pairs = int(rope.frequencies.size());
  return rope_tables_.emplace_back(RopeTable{rope, RowBuffer(pairs), RowBuffer(pairs)});
}

void Workspace::begin(const Batch& new_batch, const float* new_hidden_states) {
  batch = &new_batch;
  hidden_states = new_hidden_states;
  rows = int(batch->rows.size());
  only_output_rows_ = false;
  for (auto& [key, buffer] : buffers_) buffer.reserve(rows * std::get<2>(key));
  for (RopeTable& rope_table : rope_tables_) {
    rope_table.cos.reserve(rows);
    rope_table.sin.reserve(rows);
  }
}

void Workspace::set_angles(int row) {
  for (auto& [rope, cos, sin] : rope_tables_)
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

void Workspace::prepare(RowBuffer& from, Readers readers) {
  inputs.reset(rows, readers);
  pool.run(rows, [&](int row, int) { inputs.set_row(row, from[row]); });
}

void Workspace::project(std::initializer_list<Projection> projections) {
  int groups = 0;
  for (const Projection& projection : projections) groups += output_groups(projection.matrix);
  pool.run(groups, [&](int group, int) {
    const Projection* projection = projections.begin();
    while (group >= output_groups(projection->matrix)) group -= output_groups(projection++->matrix);
    inputs.multiply(projection->matrix, group, projection->out[0], projection->out.stride());
  });
}

void Workspace::add_to_residual(const Matrix& matrix, RowBuffer& from,
                                const ResidualAdd& residual_add) {
  prepare(from, {&matrix});
  const bool direct = residual_add.norm.empty() && residual_add.scale == 1;
  RowBuffer& out = direct ? residual : branch;
  pool.run(output_groups(matrix),
           [&](int group, int) { inputs.multiply(matrix, group, out[0], out.stride(), direct); });
  if (!direct) pool.run(rows, [&](int row, int) { add_branch(row, residual_add); });
}

void Workspace::add_branch(int row, const ResidualAdd& residual_add) {
  if (!residual_add.norm.empty()) apply_norm(residual_add.norm, branch[row], normalised[row]);
  const float* result = residual_add.norm.empty() ? branch[row] : normalised[row];
  add_scaled(result, residual_add.scale, hidden, residual[row]);
}

void Workspace::norm_head(const Norm& norm, float* head, float head_epsilon) const {
  const int size = int(norm.size());
  float padded_copy[kMaxHeadDim];
  std::fill(std::copy_n(head, size, padded_copy), padded_copy + padded(size), 0.0f);
  kernels.rms_norm(padded_copy, norm.data(), size, head_epsilon, head);
}

void Workspace::norm_streams(const Norm& norm, const float* values, float* out) const {
  for (int first = 0; first < stream_width(); first += hidden) {
    kernels.rms_norm(values + first, &norm[first], hidden, epsilon, out + first);
  }
}

void Workspace::keep_output_rows(RowBuffer* mixed) {
  rows = 0;
  only_output_rows_ = true;
  for (int row : batch->output_rows) {
    for (RowBuffer* buffer : {&residual, mixed}) {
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
