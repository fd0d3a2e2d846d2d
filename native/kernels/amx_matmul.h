// Matrix products whose integer sums come from AMX. Include simd/avx512.h first.
//
// The sums are exact, and vector code scales them in the order of matmul.h, so the bits are the
// same. Every group has its own scales, so the tiles cannot add groups up, and scaling is most of
// the cost.
#pragma once

#include "amx_pipeline.h"

namespace forerun {
namespace {

// On Emerald Rapids, AMX is no faster for rows that fit one AVX-512 tile: 12 rows of q8 or q4 from
// memory take 1.0 to 1.1 of the time, and 8 rows 1.1 to 1.2.
constexpr int kFewestAmxRows = 13;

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
