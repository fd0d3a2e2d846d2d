#include "streams.h"

#include "../elementary.h"

namespace forerun {

StreamGate::StreamGate(const StreamGateWeights& weights, Workspace& work)
    : weights_(weights),
      work_(work),
      ones_(weights.down.outputs, 1),
      normed_(work.buffer("normed streams", work.stream_width())),
      low_(work.buffer("stream summary", weights.down.outputs)),
      gates_(work.buffer("stream gates", work.stream_width())),
      scores_(work.buffer("stream scores", work.stream_count)),
      shares_(work.buffer("stream shares", work.stream_count)) {
  const int width = work.stream_width(), rank = weights.down.outputs;
  require(width && work.hidden % kGroup == 0 && sized(weights.norm, width) &&
              sized(weights.down, rank, width) && sized(weights.up, width, rank) &&
              (!weights.inject.outputs || sized(weights.inject, work.stream_count, width)),
          "a gate of the streams has the wrong shape");
}

void StreamGate::read() {
  const int count = work_.stream_count, hidden = work_.hidden, rank = weights_.down.outputs;
  const float part = 1 / float(count);
  work_.inputs.reset(work_.rows, {&weights_.down, &weights_.inject});
  work_.pool.run(work_.rows, [&](int row, int) {
    work_.norm_streams(weights_.norm, work_.streams_of(row), normed_[row]);
    work_.inputs.set_row(row, normed_[row]);
  });
  work_.project({{weights_.down, low_}, {weights_.inject, scores_}});

  work_.inputs.reset(work_.rows, {&weights_.up});
  work_.pool.run(work_.rows, [&](int row, int) {
    for (int i = 0; i < rank; ++i) low_[row][i] *= part;
    work_.kernels.activate({Activation::Kind::silu}, low_[row], ones_.data(), rank);
    work_.inputs.set_row(row, low_[row]);
    for (int stream = 0; stream < weights_.inject.outputs; ++stream) {
      shares_[work_.origin(row)][stream] = 2 / (1 + portable_exp(-scores_[row][stream] * part));
    }
    std::fill_n(work_.normalised[row], hidden, 0.0f);
    std::fill_n(work_.residual[row], hidden, 0.0f);
  });
  work_.pool.run(hidden / kGroup, [&](int group, int) {
    for (int first = group * kGroup; first < work_.stream_width(); first += hidden) {
      work_.inputs.multiply(weights_.up, first / kGroup, gates_[0], gates_.stride());
      for (int row = 0; row < work_.rows; ++row) {
        float* gate = gates_[row] + first;
        work_.kernels.activate({Activation::Kind::sigmoid}, gate, normed_[row] + first, kGroup);
        add_scaled(gate, part, kGroup, work_.normalised[row] + group * kGroup);
      }
    }
  });
}

void StreamGate::write() {
  const int count = work_.stream_count, hidden = work_.hidden;
  work_.pool.run(work_.rows, [&](int row, int) {
    float *streams = work_.streams_of(row), *residual = work_.residual[row];
    for (int i = 0; i < count; ++i) {
      add_scaled(residual, shares_[work_.origin(row)][i], hidden, streams + i * hidden);
    }
    std::fill_n(residual, hidden, 0.0f);
    for (int i = 0; i < count; ++i)
      add_scaled(streams + i * hidden, 1 / float(count), hidden, residual);
  });
}

}  // namespace forerun
