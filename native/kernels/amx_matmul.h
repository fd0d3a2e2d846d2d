// Matrix products whose integer sums come from AMX. Include simd/avx512.h first.
//
// The sums are exact, and vector code scales them in the order of matmul.h, so the bits are the
// same. Every group has its own scales, so the tiles cannot add groups up, and scaling is most of
// the cost.
#pragma once

#include "amx_pipeline.h"

namespace forerun {
namespace {

constexpr int kFewestAmxRows = 13;

// The figures are AMX's time over AVX-512's on Emerald Rapids, with weights from memory.
constexpr bool amx_is_faster(int rows, int inputs) {
  // Short panels do not repay filling the pipeline: up to 1.3 for 13 to 24 rows of q8.
  if (inputs <= 1024) return rows > 24;
  // A second tile costs nearly as much as a full one: up to 1.1.
  if (rows == kTileRows + 1 || rows == kTileRows + 2) return false;
  // 1.0 to 1.1 for 12 rows, and 1.1 to 1.2 for 8.
  return rows >= kFewestAmxRows;
}

struct BandJob {
  Block first;
  int groups;
  int tiles;
  int rows;
  const float* bias;
  float* out;
  size_t stride;
  bool accumulate;
};

// A lone tile has its own code, with less to count: 16 rows of q4 took 0.9 of the time.
template <Format kFormat, int kHeight, bool kLone>
__attribute__((noinline)) void multiply_band(const BandJob& job, const InputTile<kFormat>* inputs) {
  const int tiles = kLone ? 1 : job.tiles;
  Stages stages;
  TileTotals<kHeight> totals[kBandTiles];
  std::memset(totals, 0, tiles * sizeof totals[0]);
  Pipeline<kFormat>{{job.first, job.groups}, inputs, tiles, stages}.template run<kHeight>(totals);
  for (int row = 0; row < job.rows; ++row) {
    for (int side = 0; side < kPanelsPerGroup; ++side) {
      float* out = job.out + row * job.stride + side * kLanes;
      Floats total = totals[row / kHeight][row % kHeight][side];
      if (job.bias) total = add(total, load(job.bias + side * kLanes));
      store(job.accumulate ? add(load(out), total) : total, out);
    }
  }
}

template <Format kFormat, bool kLone, int kHeight = kTileRows>
FORERUN_INLINE void multiply_band_of(int height, const BandJob& job,
                                     const InputTile<kFormat>* inputs) {
  if (height == kHeight) return multiply_band<kFormat, kHeight, kLone>(job, inputs);
  if constexpr (kHeight > even_height(kLone ? kFewestAmxRows : kTileRows + 1)) {
    multiply_band_of<kFormat, kLone, kHeight - 2>(height, job, inputs);
  }
}

template <Format kFormat>
void multiply_tiles(const Matrix& matrix, int group, const Prepared& inputs, float* out,
                    size_t stride, bool accumulate) {
  const Tiling tiling(inputs.rows);
  configure_tiles(tiling.height);
  const Block first = block_at(matrix, group * kPanelsPerGroup, 0);
  const float* bias = matrix.bias ? matrix.bias + group * kGroup : nullptr;
  BandJob job = {first, inputs.groups, 0, 0, bias, nullptr, stride, accumulate};
  for (int tile = 0; tile < tiling.tiles; tile += kBandTiles) {
    const int row = tile * tiling.height;
    job.tiles = tiling.band_tiles(tile);
    job.rows = smaller(job.tiles * tiling.height, inputs.rows - row);
    job.out = out + row * stride + group * kGroup;
    const InputTile<kFormat>* band = band_inputs<kFormat>(inputs, tile);
    if (tiling.tiles == 1) return multiply_band_of<kFormat, true>(tiling.height, job, band);
    multiply_band_of<kFormat, false>(tiling.height, job, band);
  }
}

}  // namespace
}  // namespace forerun
