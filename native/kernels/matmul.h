// Matrix products, written over the primitives of whichever simd/ header was included first.
//
// Each output adds up its spans from first to last, whatever the tile's height. All rows are done
// with one span before the next begins, so its weights stay in L1.
#pragma once

#include "../kernels.h"
#include "tiles.h"
#include "wide_tiles.h"

namespace forerun {
namespace {

// Rows are multiplied in bands of at most this many, whose totals are all kept at once.
constexpr int kMaxBandRows = 256;

// The tile type for a format. `ByteInputs` is the form of the activations for 8-bit weights.
template <Format kFormat, class ByteInputs,
          class Levels = std::conditional_t<level_bits(kFormat) == 8, ByteInputs, ByteLevels>>
using TileOf = std::conditional_t<
    is_float(kFormat), FloatTile<kFormat>,
    std::conditional_t<
        !is_wide(kFormat), NarrowTile<kFormat, Levels>,
        std::conditional_t<kFormat == Format::q8 || (kFormat == Format::q4 && kFoldsInTiles),
                           WideTile<kFormat, Levels>, ScaledTile<kFormat>>>>;

// The height of the fewest equal tiles that hold `rows` rows.
constexpr int tile_height(int rows, int max_height) {
  return rows <= max_height ? rows : ceil_div(rows, ceil_div(rows, max_height));
}

template <class Input>
FORERUN_INLINE Input* span_at(const PreparedRows& prepared, int span, int row) {
  return reinterpret_cast<Input*>(prepared.data) + size_t(span) * prepared.rows + row;
}

template <class ByteInputs>
size_t span_bytes(Format format) {
  size_t bytes = 0;
  with_format(format, [&](auto constant) {
    bytes = sizeof(typename TileOf<decltype(constant)::value, ByteInputs>::Input);
  });
  return bytes;
}

template <class ByteInputs>
void prepare(const PreparedRows& into, int row, const float* values) {
  with_format(into.format, [&](auto constant) {
    using Input = typename TileOf<decltype(constant)::value, ByteInputs>::Input;
    for (int span = 0; span * kSpanGroups < into.groups; ++span) {
      span_at<Input>(into, span, row)
          ->set(values + span * kSpan, smaller(into.groups - span * kSpanGroups, kSpanGroups));
    }
  });
}

template <class Tile, int kRows>
FORERUN_KERNEL void add_tile(const SpanJob& job, int side, const typename Tile::Input* inputs,
                             Totals* totals) {
  constexpr int kPanels = sides_at_once(kRows);
  Tile::template add_span<kRows, kPanels>(job, kPanels == kSides ? 0 : side, inputs, totals);
}

template <class Tile, int kRows = Tile::kMaxRows>
FORERUN_INLINE void add_rows(int rows, const SpanJob& job, int side,
                             const typename Tile::Input* inputs, Totals* totals) {
  if (rows == kRows) return add_tile<Tile, kRows>(job, side, inputs, totals);
  // Weights are unpacked only if the rows fill a tile, and then every tile is at least half full.
  if constexpr (kRows > (Tile::kUnpacks ? Tile::kMaxRows / 2 : 1))
    add_rows<Tile, kRows - 1>(rows, job, side, inputs, totals);
}

// The operands of a product: one pair of panels, and one band of the rows.
struct Band {
  const Matrix& matrix;
  int pair;
  const PreparedRows& inputs;
  int first_row, rows;

  // Calls body(span, its first weight block, its number of groups) for each span.
  template <Format kFormat, class Body>
  FORERUN_INLINE void for_each_span(Body body) const {
    constexpr int kScaleBytes = kSides * span_scale_bytes(kFormat), kSpansAhead = 4;
    Matrix known = matrix;
    known.format = kFormat;  // lets the compiler work out the format's sizes
    WeightBlock first = block_at(known, pair * kSides, 0);
    for (int span = 0, left = inputs.groups; left > 0; ++span, left -= kSpanGroups) {
      for (int offset = 0; offset < kScaleBytes; offset += kLineBytes) {
        prefetch_line(first.span_scales, kSpansAhead * kScaleBytes + offset);
      }
      const int groups = smaller(left, kSpanGroups);
      body(span, first, groups);
      first = neighbour(kFormat, first, groups, 0);
      first.span_scales += kScaleBytes;
    }
  }
};

template <class Tile>
void add_band(const Band& band, Totals* totals) {
  constexpr Format kFormat = Tile::kWeights;
  static_assert(!Tile::kUnpacks || kMinUnpackedRows >= Tile::kMaxRows);
  UnpackedSpan unpacked;
  SpanTiles<kFormat> tiles(band.rows, Tile::kMaxRows, &unpacked);
  band.for_each_span<kFormat>([&](int span, const WeightBlock& first, int groups) FORERUN_LAMBDA {
    if constexpr (Tile::kUnpacks) Tile::unpack(first, groups, unpacked);
    const auto* inputs = span_at<typename Tile::Input>(band.inputs, span, band.first_row);
    tiles.for_each(first, groups,
                   [&](const SpanJob& job, int row, int rows, int side) FORERUN_LAMBDA {
                     add_rows<Tile>(rows, job, side, inputs + row, totals + row);
                   });
  });
}

template <Format kFormat, class ByteInputs>
FORERUN_INLINE void add_band_of(const Band& band, Totals* totals) {
  if constexpr (is_wide(kFormat) && bits(kFormat) < 8 && kMinUnpackedRows <= kMaxBandRows) {
    // Where 8-bit levels cost no more than 4-bit ones, q4's scales are folded into its levels.
    constexpr bool kFolds = kFormat == Format::q4 && !Sums<1, 1, kFormat>::kAppliesScales;
    using Unpacked =
        std::conditional_t<kFolds, WideTile<kFormat, ByteLevels, true>, ScaledTile<kFormat, true>>;
    if (band.rows >= kMinUnpackedRows) return add_band<Unpacked>(band, totals);
  }
  // Without VNNI, narrow formats are unpacked too. On Zen 3 that pays from 20 rows, by 7% at 64.
  if constexpr (!is_wide(kFormat) && bits(kFormat) < 8 && Sums<1, 1, Format::q4>::kAppliesScales) {
    using Levels = std::conditional_t<level_bits(kFormat) == 8, ByteInputs, ByteLevels>;
    if (band.rows > 20) return add_band<NarrowTile<kFormat, Levels, true>>(band, totals);
  }
  add_band<TileOf<kFormat, ByteInputs>>(band, totals);
}

template <class ByteInputs>
void add_any_band(const Band& band, Totals* totals) {
  with_format(band.matrix.format, [&](auto constant) {
    add_band_of<decltype(constant)::value, ByteInputs>(band, totals);
  });
}

template <void kAddBand(const Band&, Totals*)>
void multiply(const Matrix& matrix, int group, const PreparedRows& inputs, float* out,
              size_t stride, bool accumulate) {
  for (int first = 0, rows; first < inputs.rows; first += rows) {
    rows = tile_height(inputs.rows - first, kMaxBandRows);
    Totals totals[kMaxBandRows + kSpareRows];
    float* out_row = out + first * stride;
    for (int row = 0; row < rows; ++row) {
      totals[row][0] = totals[row][1] = splat(0);
      prefetch_for_write(out_row + row * stride, kGroup);
    }
    kAddBand({matrix, group, inputs, first, rows}, totals);
    const float* bias = matrix.bias ? matrix.bias + group * kGroup : nullptr;
    for (int row = 0; row < rows; ++row, out_row += stride) {
      FORERUN_UNROLL
      for (int side = 0; side < kSides; ++side) {
        float* destination = out_row + side * kLanes;
        Floats total = totals[row][side];
        if (bias) total = add(total, load(bias + side * kLanes));
        store(accumulate ? add(load(destination), total) : total, destination);
      }
    }
  }
}

uint32_t read(const uint8_t* data, size_t bytes, int streams, bool prefetch) {
  const size_t length = bytes / streams / kLineBytes * kLineBytes;
  uint32_t sum = 0;
  for (size_t offset = 0; offset < length; offset += kLineBytes) {
    for (int stream = 0; stream < streams; ++stream) {
      const uint8_t* line = data + stream * length + offset;
      if (prefetch) prefetch_line(line, kL1PrefetchBytes / streams);
      sum += *line;  // memory delivers the whole line
    }
  }
  return sum;
}

}  // namespace
}  // namespace forerun
