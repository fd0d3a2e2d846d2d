// The wide formats' products on AMX. Its tiles sum a whole span before vector code scales it.
//
// A span's weights are first multiplied by their small scales. The weights of GGUF's K types then
// need two bytes, and each byte gets a product of its own.
#pragma once

#include "amx_tiles.h"

namespace forerun {
namespace {

template <Format kFormat>
constexpr int kWeightBytes = is_ggml(kFormat) ? 2 : 1;

// Splits each scaled weight into low + 256 * high, in signed bytes. Any offset is left out.
template <Format kFormat>
FORERUN_INLINE void split_k_type(const WeightBlock& first, UnpackedSpan& low, UnpackedSpan& high) {
  for (int at = 0; at < kSpanGroups * kSides; ++at) {
    const int group = at / kSides, side = at % kSides;
    const PackedGroup<kFormat> packed = {neighbour(kFormat, first, group, side)};
    FORERUN_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      const IntReg scale =
          part_scales<kFormat>(packed.block, quad / kQuadsPerPart<kFormat>).registers[0];
      const Shorts scales = Shorts(scale << 16 | (scale & 0xffff));
      const Shorts levels = Shorts(packed.levels(quad, 0, 0));
      const Shorts even = ((levels & 255) - uint16_t(zero_level(kFormat))) * scales;
      const Shorts odd = ((levels >> 8) - uint16_t(zero_level(kFormat))) * scales;
      const int line = group * kQuads + quad;
      low.lines[line][side] = {{IntReg((even & 255) | odd << 8)}};
      high.lines[line][side] = {{IntReg((even + 128) >> 8 | ((odd + 128) & 0xff00))}};
    }
  }
}

struct SignedGroup {
  PackedGroup<Format::q8> packed;

  FORERUN_INLINE IntReg levels(int quad, int side, int at) const {
    return packed.levels(quad, side, at) ^ 0x80808080;
  }
};

// A tile's rows must be evenly spaced, which a weight block's lines are not, so even q8 is copied.
template <Format kFormat>
FORERUN_INLINE void unpack_signed(const WeightBlock& first, int groups, UnpackedSpan* into) {
  if constexpr (is_ggml(kFormat)) {
    split_k_type<kFormat>(first, into[0], into[1]);
  } else if constexpr (kFormat == Format::q4) {
    into->fill<kFormat>(first, groups,
                        [](const WeightBlock& block) { return FoldedGroup<1, 0>(block); });
  } else {
    into->fill<kFormat>(first, groups,
                        [](const WeightBlock& block) { return SignedGroup{{block}}; });
  }
  if (groups % 2) std::memset(into->lines[groups * kQuads], 0, kQuads * sizeof into->lines[0]);
}

// Adds one byte of the weights for two groups, times the inputs in their tile, to two sums.
template <int kSums>
FORERUN_INLINE void add_two_groups(const UnpackedSpan& weights, int group) {
  load_tile<kWeightTiles>(&weights.lines[group * kQuads][0], sizeof weights.lines[0]);
  add_tile_product<kSums, kInputTiles, kWeightTiles>();
  load_tile<kWeightTiles + 1>(&weights.lines[group * kQuads][1], sizeof weights.lines[0]);
  add_tile_product<kSums + 1, kInputTiles, kWeightTiles + 1>();
}

template <Format kFormat>
void add_wide_band(const Band& band, Totals* totals) {
  using Input = WideSpan<kFormat, ByteLevels>;
  constexpr bool kTwoBytes = kWeightBytes<kFormat> == 2;
  configure_tiles(kTileRows, 2 * kGroup);
  UnpackedSpan unpacked[kWeightBytes<kFormat>];
  SpanTiles<kFormat> tiles(band.rows, kTileRows, nullptr, true);
  band.for_each_span<kFormat>([&](int span, const WeightBlock& first, int groups) {
    unpack_signed<kFormat>(first, groups, unpacked);
    const Input* inputs = span_at<Input>(band.inputs, span, band.first_row);
    tiles.for_each(first, groups, [&](const SpanJob& job, int row, int rows, int) {
      GroupCursor<kFormat, kSides> cursor(job, 0);
      zero_tile<kSumTiles>(), zero_tile<kSumTiles + 1>();
      if (kTwoBytes) zero_tile<kSumTiles + 2>(), zero_tile<kSumTiles + 3>();
      for (int group = 0; group < groups; group += 2) {
        cursor.next(), cursor.next();  // only for their prefetches
        load_tile<kInputTiles>(inputs[row].levels + group * kGroup, sizeof(Input));
        add_two_groups<kSumTiles>(unpacked[0], group);
        if constexpr (kTwoBytes) add_two_groups<kSumTiles + 2>(unpacked[1], group);
      }
      Ints sums[2 * kSides][kTileRows];
      store_tile<kSumTiles>(sums[0], kLineBytes), store_tile<kSumTiles + 1>(sums[1], kLineBytes);
      if (kTwoBytes)
        store_tile<kSumTiles + 2>(sums[2], kLineBytes),
            store_tile<kSumTiles + 3>(sums[3], kLineBytes);
      const auto scale_rows = [&](int i, auto count) FORERUN_LAMBDA {
        const auto sum_at = [&](int at, int side) FORERUN_LAMBDA {
          const Ints low = sums[side][i + at];
          return kTwoBytes ? low + (sums[kSides + side][i + at] << 8) : low;
        };
        scale_span<kFormat, has_offsets(kFormat), count, kSides>(
            PackedFactors<kFormat>{first}, inputs + row + i, sum_at, totals + row + i, 0);
      };
      int i = 0;
      for (; i + 4 <= rows; i += 4) scale_rows(i, std::integral_constant<int, 4>());
      for (; i < rows; ++i) scale_rows(i, std::integral_constant<int, 1>());
    });
  });
}

}  // namespace
}  // namespace forerun
