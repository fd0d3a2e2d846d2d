// The inner loop of the narrow AMX products: two panels of weights times one band of rows.
//
// A step is one group of inputs for one tile of rows. The tiles multiply it, their sums are stored
// during the next step, and vector code scales them during the one after that. Steps alternate
// between two sets of tile registers for sums and inputs. On Emerald Rapids, one panel at a time
// took up to 1.4 times as long.
#pragma once

#include "amx_tiles.h"
#include "amx_weights.h"

namespace forerun {
namespace {

// The buffers between the pipeline's stages. A tile load waits for stores that are still in flight,
// so weights are unpacked kLead groups early. Their factors are needed two steps late.
struct Stages {
  static constexpr int kLead = 2;
  static constexpr unsigned kWeightGroups = 4;
  static constexpr unsigned kFactorGroups = 8;

  IntReg weights[kWeightGroups][kSides][kQuads];
  Factors factors[kFactorGroups][kSides];
  IntReg sums[2][kSides][kTileRows];
};

template <Format kFormat>
struct Pipeline {
  PanelPair<kFormat> weights;
  const NarrowSpan<kFormat, ByteLevels>* inputs;
  int span_stride, height, tiles;
  Stages& stages;

  // Adds the product to the totals of each tile.
  template <int kHeight>
  FORERUN_INLINE void run(Totals* totals) const {
    Position multiplied = fill(*this), scaled;
    do {
      multiply_and_scale<0, kHeight>(multiplied, scaled, totals);
      if (scaled.group == weights.groups) return;
      multiply_and_scale<1, kHeight>(multiplied, scaled, totals);
    } while (scaled.group < weights.groups);
  }

 private:
  static constexpr int kSlices = PanelPair<kFormat>::kPrefetchShares;

  struct Position {
    int group = 0, tile = 0;
  };

  FORERUN_INLINE auto* rows_at(const Position& at) const {
    return inputs + size_t(at.group) / kSpanGroups * span_stride + at.tile * height;
  }

  FORERUN_INLINE void advance(Position& position) const {
    if (tiles > 1 && ++position.tile < tiles) return;
    position.tile = 0;
    ++position.group;
  }

  // Runs the two steps that have nothing to scale. Every height shares this code.
  static __attribute__((noinline)) Position fill(Pipeline pipeline) {
    for (int group = 0; group < Stages::kLead; ++group) {
      for (int side = 0; side < kSides; ++side) pipeline.unpack(group, side);
    }
    Position at;
    pipeline.multiply<0, false>(at, [](int) {});
    pipeline.multiply<1, true>(at, [](int) {});
    return at;
  }

  FORERUN_INLINE void unpack(int group, int side) const {
    if (group >= weights.groups) return;
    weights.unpack(group, side, stages.weights[group % Stages::kWeightGroups][side],
                   stages.factors[group % Stages::kFactorGroups][side]);
  }

  // The vector work that goes between two tile instructions. The band's tiles share the
  // prefetching.
  template <int kSlice, class Scale>
  FORERUN_INLINE void slice(const Position& at, Scale scale) const {
    if (at.tile == kSlice * tiles / kSlices) weights.template prefetch<kSlice>(at.group);
    scale(kSlice);
  }

  // Multiplies one step and stores the one before. Steps past the end give sums that nobody reads.
  //
  // On Emerald Rapids a tile load takes three to five times as long while the core's other thread
  // is busy. Then 64 rows took 1.2 to 1.4 times as long with no vector work between the tile
  // instructions.
  template <int kTurn, bool kStores, class Scale>
  FORERUN_INLINE void multiply(Position& at, Scale scale) const {
    constexpr int kSums = kSumTiles + kTurn * kSides;
    constexpr int kEarlierSums = kSumTiles + (1 - kTurn) * kSides;
    constexpr int kInputs = kInputTiles + kTurn;
    const bool new_group = at.tile == 0 && at.group < weights.groups;
    const auto& unpacked = stages.weights[at.group % Stages::kWeightGroups];
    auto& earlier_sums = stages.sums[1 - kTurn];

    if (at.group < weights.groups) {
      load_tile<kInputs>(rows_at(at)->levels + at.group % kSpanGroups * kGroup, sizeof *inputs);
    }
    slice<0>(at, scale);
    if (kStores) store_tile<kEarlierSums>(earlier_sums[0], kLineBytes);
    slice<1>(at, scale);
    if (new_group) load_tile<kWeightTiles>(unpacked[0], kLineBytes);
    slice<2>(at, scale);
    if (kStores) store_tile<kEarlierSums + 1>(earlier_sums[1], kLineBytes);
    zero_tile<kSums>();
    add_tile_product<kSums, kInputs, kWeightTiles>();
    slice<3>(at, scale);
    if (new_group) {
      load_tile<kWeightTiles + 1>(unpacked[1], kLineBytes);
      unpack(at.group + Stages::kLead, 0);
    }
    slice<4>(at, scale);
    zero_tile<kSums + 1>();
    add_tile_product<kSums + 1, kInputs, kWeightTiles + 1>();
    if (new_group) unpack(at.group + Stages::kLead, 1);
    slice<5>(at, scale);
    advance(at);
  }

  // While the tiles work, only one port multiplies and converts vectors. So one panel's sums, which
  // are under 2^22, are converted on the other port, by inverting round_to_int. That took 0.9 of
  // the time on an idle core.
  static FORERUN_INLINE Floats to_floats(IntReg sums, int side) {
    if (side == 0) return {{to_float_reg(sums)}};
    return add(as_floats({{sums + bits_as<uint32_t>(kRoundingShift)}}), splat(-kRoundingShift));
  }

  template <int kTurn, int kHeight>
  FORERUN_INLINE void multiply_and_scale(Position& multiplied, Position& scaled,
                                         Totals* totals) const {
    // The factors are copied, since the compiler would reload them after each tile instruction.
    Factors factors[kSides];
    for (int side = 0; side < kSides; ++side) {
      const Factors& kept = stages.factors[scaled.group % Stages::kFactorGroups][side];
      factors[side].scales = kept.scales;
      if constexpr (has_offsets(kFormat)) factors[side].offsets = kept.offsets;
    }
    const auto* rows = rows_at(scaled);
    const int group = scaled.group % kSpanGroups;
    Totals* tile_totals = totals + scaled.tile * kHeight;
    multiply<kTurn, true>(multiplied, [&](int slice) FORERUN_LAMBDA {
      const int end = (slice + 1) * kHeight / kSlices;
      FORERUN_UNROLL
      for (int row = slice * kHeight / kSlices; row < end; ++row) {
        const Floats input_scale = splat(rows[row].scales[group]);
        FORERUN_UNROLL
        for (int side = 0; side < kSides; ++side) {
          const Floats dots = to_floats(stages.sums[kTurn][side][row], side);
          Floats total =
              mul_add(dots, mul(factors[side].scales, input_scale), tile_totals[row][side]);
          if constexpr (has_offsets(kFormat)) {
            total = mul_add(factors[side].offsets, splat(rows[row].totals[group]), total);
          }
          tile_totals[row][side] = total;
        }
      }
    });
    advance(scaled);
  }
};

}  // namespace
}  // namespace forerun
