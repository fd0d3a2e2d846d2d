// What one span adds to a tile's totals, for the wide formats.
#pragma once

#include "inputs.h"
#include "unpacked_span.h"

namespace forerun {
namespace {

// The tile that runs one integer sum through the span: for q8, or q4 with its scales folded in.
template <Format kFormat, class Levels, bool kUnpacked = false>
struct WideTile {
  using Input = WideSpan<kFormat, Levels>;
  static constexpr Format kWeights = kFormat;
  static constexpr int kMaxRows = kMaxWideRows;
  static constexpr bool kUnpacks = kUnpacked;

  static FORERUN_KERNEL void unpack(const WeightBlock& first, int groups, UnpackedSpan& into) {
    into.fill<kFormat>(first, groups,
                       [](const WeightBlock& block) { return FoldedGroup<1>(block); });
  }

  template <int kRows, int kPanels>
  static FORERUN_INLINE void add_span(const SpanJob& job, int first_side, const Input* inputs,
                                      Totals* __restrict totals) {
    Sums<kRows, kPanels, Format::q8> sums([&](int row) { return inputs[row].starts[0]; });
    GroupCursor<kFormat, kPanels> cursor(job, first_side);
    int group = 0;
    do {
      WeightBlock block = cursor.next();
      if constexpr (kFormat == Format::q4 && !kUnpacks) {
        sums.template add<0>(FoldedGroup<kPanels>(block), inputs, group);
      } else {
        sums.template add<0>(weights_of<kFormat, kUnpacks>(job, block, group, first_side), inputs,
                             group);
      }
    } while (++group < job.groups);
    scale_span<kFormat, false, kRows, kPanels>(
        PackedFactors<kFormat>{neighbour(kFormat, job.first, 0, first_side)}, inputs,
        [&](int row, int side) FORERUN_LAMBDA { return sums.at(row, side); }, totals, first_side);
  }
};

// The tile that multiplies each part's integer sum by its small scale, and adds it to the span's
// sum. On Zen 3, unrolling the span or shuffling the scales into place was within 2%, or slower.
template <Format kFormat, bool kUnpacked = false>
struct ScaledTile {
  using Input = WideSpan<kFormat, ByteLevels>;
  static constexpr Format kWeights = kFormat;
  static constexpr int kMaxRows = kMaxScaledRows;
  static constexpr bool kUnpacks = kUnpacked;

  static FORERUN_KERNEL void unpack(const WeightBlock& first, int groups, UnpackedSpan& into) {
    into.fill<kFormat>(first, groups,
                       [](const WeightBlock& block) { return PackedGroup<kFormat>{block}; });
    into.factors.fill(PackedFactors<kFormat>{first}, groups);
  }

  static FORERUN_INLINE auto factors_of(const SpanJob& job, int side) {
    if constexpr (kUnpacked) {
      return DecodedFactors::View{job.unpacked->factors.sides + side};
    } else {
      return PackedFactors<kFormat>{neighbour(kFormat, job.first, 0, side)};
    }
  }

  // Adds one part's products to `own` if Sums applies scales itself, and otherwise to `scaled`.
  template <int kPart, int kRows, int kPanels, class Weights, class Factors>
  static FORERUN_INLINE void add_part(const Weights& weights, const Factors& factors,
                                      const Input* inputs, int group,
                                      Sums<kRows, kPanels, kFormat>& own,
                                      Ints (&scaled)[kRows][kPanels]) {
    Ints scales[kPanels];
    FORERUN_UNROLL
    for (int side = 0; side < kPanels; ++side) {
      scales[side] = factors.multipliers(group, kPart, side);
    }
    if constexpr (Sums<kRows, kPanels, kFormat>::kAppliesScales) {
      own.template add<kPart>(weights, inputs, group, scales);
    } else {
      Sums<kRows, kPanels, kFormat> sums(
          [=](int row) { return inputs[row].part_start(group, kPart); });
      sums.template add<kPart>(weights, inputs, group);
      FORERUN_UNROLL
      for (int i = 0; i < kRows * kPanels; ++i) {
        const int row = i / kPanels, side = i % kPanels;
        scaled[row][side] = pinned(scaled[row][side] + sums.at(row, side) * scales[side]);
      }
    }
  }

  template <int kRows, int kPanels>
  static FORERUN_INLINE void add_span(const SpanJob& job, int first_side, const Input* inputs,
                                      Totals* __restrict totals) {
    using TileSums = Sums<kRows, kPanels, kFormat>;
    TileSums own([](int) { return 0u; });
    Ints scaled[kRows][kPanels] = {};
    const auto factors = factors_of(job, first_side);
    GroupCursor<kFormat, kPanels> cursor(job, first_side);
    int group = 0;
    do {
      WeightBlock block = cursor.next();
      auto weights = weights_of<kFormat, kUnpacks>(job, block, group, first_side);
      add_part<0>(weights, factors, inputs, group, own, scaled);
      if constexpr (scales_per_group(kFormat) == 2)
        add_part<1>(weights, factors, inputs, group, own, scaled);
    } while (++group < job.groups);

    const auto sum_at = [&](int row, int side) FORERUN_LAMBDA {
      return TileSums::kAppliesScales ? own.at(row, side) : scaled[row][side];
    };
    scale_span<kFormat, kFormat != Format::q6_k, kRows, kPanels>(factors, inputs, sum_at, totals,
                                                                 first_side);
  }
};

}  // namespace
}  // namespace forerun
