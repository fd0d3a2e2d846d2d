// What one span adds to a tile's totals, for float and narrow formats. A tile is some rows of
// inputs times one or both panels of a pair.
#pragma once

#include "inputs.h"
#include "unpacked_span.h"

namespace forerun {
namespace {

template <Format kFormat>
struct FloatTile {
  using Input = FloatSpan;
  static constexpr Format kWeights = kFormat;
  static constexpr int kMaxRows = kMaxFloatRows;
  static constexpr bool kUnpacks = false;

  static FORERUN_INLINE Floats weights(const WeightBlock& block, int input) {
    if constexpr (kFormat == Format::bf16) {
      Ints pairs = load_ints(line_of(kFormat, block, input / 2));
      return input % 2 ? high_bf16(pairs) : low_bf16(pairs);
    }
    const uint8_t* lanes = float_at(kFormat, block, 0, input);
    return kFormat == Format::f16 ? load_halves(lanes) : as_floats(load_ints(lanes));
  }

  template <int kRows, int kPanels>
  static FORERUN_INLINE void add_span(const SpanJob& job, int first_side, const Input* inputs,
                                      Totals* __restrict totals) {
    Floats sums[kRows][kPanels] = {};
    GroupCursor<kFormat, kPanels> cursor(job, first_side);
    for (int group = 0; group < job.groups; ++group) {
      WeightBlock block = cursor.next();
      FORERUN_UNROLL
      for (int input = 0; input < kGroup; ++input) {
        Floats columns[kPanels];
        FORERUN_UNROLL
        for (int side = 0; side < kPanels; ++side) {
          columns[side] = weights(neighbour(kFormat, block, 0, side), input);
        }
        FORERUN_UNROLL
        for (int i = 0; i < kRows * kPanels; ++i) {
          Floats value = splat((inputs[i / kPanels].values + group * kGroup)[input]);
          Floats& sum = sums[i / kPanels][i % kPanels];
          sum = mul_add(columns[i % kPanels], value, sum);
        }
      }
    }
    FORERUN_UNROLL
    for (int i = 0; i < kRows * kPanels; ++i) {
      const int row = i / kPanels, side = i % kPanels;
      Floats& total = totals[row][first_side + side];
      total = add(total, sums[row][side]);
    }
  }
};

// The tile for narrow formats, which scales each group's integer sum separately.
template <Format kFormat, class Levels, bool kUnpacked = false>
struct NarrowTile {
  using Input = NarrowSpan<kFormat, Levels>;
  static constexpr Format kWeights = kFormat;
  static constexpr int kMaxRows = level_bits(kFormat) == 8 ? kMaxNarrowByteRows : kMaxNarrowRows;
  static constexpr bool kUnpacks = kUnpacked;

  static FORERUN_KERNEL void unpack(const WeightBlock& first, int groups, UnpackedSpan& into) {
    into.fill<kFormat>(first, groups,
                       [](const WeightBlock& block) { return PackedGroup<kFormat>{block}; });
  }

  static FORERUN_INLINE Floats scales(const WeightBlock& block) {
    if (scaling(kFormat) == Scaling::power) return as_floats(load_bytes(block.extras) << 24 >> 1);
    if (!has_span_scale(kFormat)) return load_halves(block.extras);
    return mul(load_halves(block.span_scales), to_floats(load_bytes(block.extras)));
  }
  static FORERUN_INLINE Floats offsets(const WeightBlock& block) {
    return load_halves(block.extras + kHalvesBytes);
  }

  template <int kRows, int kPanels>
  static FORERUN_INLINE void add_span(const SpanJob& job, int first_side, const Input* inputs,
                                      Totals* totals) {
    // Totals stay in registers if they fit beside the sums.
    constexpr int kHeld =
        2 * kRows * kPanels * kRegisters < kRegisterCount - 2 ? kRows * kPanels : 0;
    Floats own_totals[kRows][kPanels];
    FORERUN_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      own_totals[i / kPanels][i % kPanels] = totals[i / kPanels][first_side + i % kPanels];
    }
    GroupCursor<kFormat, kPanels> cursor(job, first_side);
    int group = 0;
    do {
      WeightBlock block = cursor.next();
      Sums<kRows, kPanels, kFormat> sums([&](int row) { return inputs[row].start(group); });
      sums.template add<0>(weights_of<kFormat, kUnpacked>(job, block, group, first_side), inputs,
                           group);
      FORERUN_UNROLL
      for (int side = 0; side < kPanels; ++side) {
        WeightBlock own = neighbour(kFormat, block, 0, side);
        Floats scale = scales(own), offset = has_offsets(kFormat) ? offsets(own) : Floats{};
        FORERUN_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const Input& input = inputs[row];
          Floats& total = kHeld ? own_totals[row][side] : totals[row][first_side + side];
          total =
              mul_add(to_floats(sums.at(row, side)), mul(scale, splat(input.scales[group])), total);
          if (has_offsets(kFormat)) total = mul_add(offset, splat(input.totals[group]), total);
        }
      }
    } while (++group < job.groups);
    FORERUN_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      totals[i / kPanels][first_side + i % kPanels] = own_totals[i / kPanels][i % kPanels];
    }
  }
};

}  // namespace
}  // namespace forerun
