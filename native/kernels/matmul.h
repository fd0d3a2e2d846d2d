// Matrix products, written over the primitives of whichever simd/ header was included first.
//
// Each output adds up its groups from first to last, whatever the tile's height.
#pragma once

#include "../kernels.h"

namespace forerun {
namespace {

// The sum is not a pointer, since it may lie past the end of the matrix.
template <int kCacheLevel = kPrefetchLevel>
FORERUN_INLINE void fetch(const uint8_t* base, size_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(base) + offset), 0, 4 - kCacheLevel);
}

// Walks along a panel, and asks for later weights at the pace at which they are used, so that
// arithmetic hides the wait.
struct Cursor {
  Block block;
  size_t ahead;  // how far ahead to fetch, in steps
  size_t lag;    // steps by which that falls back with each block

  static constexpr int kStepsPerBlock = 256;

  template <Format kFormat>
  FORERUN_INLINE void prefetch() const {
    constexpr int kLines = block_lines(kFormat), kExtra = extra_bytes(kFormat);
    const size_t blocks = ahead / kStepsPerBlock;
    FORERUN_UNROLL
    for (int line = 0; line < kLines; ++line) {
      fetch(line_of(kFormat, block, line), blocks * share_bytes(kFormat));
    }
    FORERUN_UNROLL
    for (int offset = 0; offset < kExtra; offset += kLineBytes) {
      fetch(block.extras + offset, blocks * kExtra);
    }
    if (is_nested(kFormat)) fetch(block.nest, (blocks / kNest + 1) * nest_bytes(kFormat));
  }

  template <Format kFormat>
  FORERUN_INLINE void advance(int group) {
    block.lines += share_bytes(kFormat);
    block.extras += extra_bytes(kFormat);
    block.nest += group % kNest == kNest - 1 ? nest_bytes(kFormat) : 0;
    ahead -= lag;
  }
};

template <class Group>
struct QuantisedTile {
  using Input = Group;
  static constexpr Format kFormat = Input::kWeights;
  static constexpr Format kWeights = kFormat;
  static constexpr int kMaxRows = bits(kFormat) == 8 ? kQ8Rows : kNarrowRows;

  // A block's first scales are number 0. Its offsets, or its second half's scales, are number 1.
  static FORERUN_INLINE Floats factors(const Block& block, int number) {
    if (scaling(kFormat) == Scaling::power) return load_powers(block.extras);
    if (!is_nested(kFormat)) return load_halves(block.extras + number * kHalvesBytes);
    return mul(load_halves(block.nest + has_offsets(kFormat) * number * kHalvesBytes),
               load_int8(block.extras + number * kLanes));
  }

  template <int kPart, int kRows>
  static FORERUN_INLINE void add_part(const Block& block, const Input* inputs,
                                      Floats (&totals)[kRows]) {
    Floats dots[kRows];
    dot<kPart>(block, inputs, dots);
    const Floats scales = factors(block, kPart);
    FORERUN_UNROLL
    for (int row = 0; row < kRows; ++row) {
      totals[row] = mul_add(dots[row], mul(scales, splat(inputs[row].scale)), totals[row]);
    }
  }

  template <int kRows>
  static FORERUN_INLINE void sum(Cursor cursor, const Input* inputs, int groups, int stride,
                                 Floats (&totals)[kRows]) {
    for (int group = 0; group < groups; cursor.advance<kFormat>(group++), inputs += stride) {
      cursor.prefetch<kFormat>();
      add_part<0>(cursor.block, inputs, totals);
      if constexpr (scales_per_group(kFormat) == 2) add_part<1>(cursor.block, inputs, totals);
      if constexpr (has_offsets(kFormat)) {
        const Floats offsets = factors(cursor.block, 1);
        FORERUN_UNROLL
        for (int row = 0; row < kRows; ++row) {
          totals[row] = mul_add(offsets, splat(inputs[row].total), totals[row]);
        }
      }
    }
  }
};

template <Format kFormat>
struct FloatTile {
  using Input = FloatGroup;
  static constexpr Format kWeights = kFormat;
  static constexpr int kMaxRows = kFloatRows;

  static FORERUN_INLINE Floats weights(const Block& block, int input) {
    if constexpr (kFormat == Format::bf16) {
      const uint8_t* pairs = line_of(kFormat, block, input / 2);
      return input % 2 ? load_odd_bf16(pairs) : load_even_bf16(pairs);
    }
    const uint8_t* lanes = float_at(kFormat, block, 0, input);
    return kFormat == Format::f16 ? load_halves(lanes)
                                  : load(reinterpret_cast<const float*>(lanes));
  }

  // Even and odd inputs have a sum each: one chain of multiply-adds is slower than memory.
  template <int kRows>
  static FORERUN_INLINE void sum(Cursor cursor, const Input* inputs, int groups, int stride,
                                 Floats (&totals)[kRows]) {
    Floats odd_totals[kRows] = {};
    for (int group = 0; group < groups; cursor.advance<kFormat>(group++), inputs += stride) {
      cursor.prefetch<kFormat>();
      FORERUN_UNROLL
      for (int input = 0; input < kGroup; ++input) {
        const Floats column = weights(cursor.block, input);
        FORERUN_UNROLL
        for (int row = 0; row < kRows; ++row) {
          Floats& total = input % 2 ? odd_totals[row] : totals[row];
          total = mul_add(column, splat(inputs[row].values[input]), total);
        }
      }
    }
    FORERUN_UNROLL
    for (int row = 0; row < kRows; ++row) totals[row] = add(totals[row], odd_totals[row]);
  }
};

// `WideInput` is the form of the inputs of 8-bit levels.
template <template <Format> class WideInput, class Body>
FORERUN_INLINE void with_tile(Format format, Body body) {
  with_format(format, [&](auto constant) {
    constexpr Format kFormat = decltype(constant)::value;
    using Input =
        std::conditional_t<level_bits(kFormat) == 8, WideInput<kFormat>, ByteGroup<kFormat>>;
    body(std::conditional_t<is_float(kFormat), FloatTile<kFormat>, QuantisedTile<Input>>());
  });
}

// Rows are shared evenly among the fewest tiles that hold them. One tile needs no division, which
// shows in a small model's short panels.
constexpr int tile_height(int rows, int tallest) {
  return rows <= tallest ? rows : ceil_div(rows, ceil_div(rows, tallest));
}

// Prepared inputs lie as [tile][group][row of the tile].
template <class Tile>
typename Tile::Input* first_group(const Prepared& prepared, int row, int height) {
  static_assert(sizeof(typename Tile::Input) <= kMaxPreparedGroupBytes);
  static_assert(Tile::kMaxRows <= kMaxTileRows);
  const int place = row < height ? row : row % height;
  return reinterpret_cast<typename Tile::Input*>(prepared.data) +
         size_t(row - place) * prepared.groups + place;
}

template <template <Format> class WideInput>
void prepare(const Prepared& into, int row, const float* values, int first, int count) {
  with_tile<WideInput>(into.format, [&](auto tile) {
    using Tile = decltype(tile);
    const int height = tile_height(into.rows, Tile::kMaxRows);
    typename Tile::Input* inputs = first_group<Tile>(into, row, height);
    for (int group = first; group < first + count; ++group) {
      inputs[size_t(group) * height].set(values + group * kGroup);
    }
  });
}

struct TileJob {
  Cursor cursor;
  int groups;
  int height;
  const float* bias;
  float* out;
  size_t stride;
  bool accumulate;
};

template <class Tile, int kRows>
__attribute__((noinline)) void multiply_tile(const TileJob& job,
                                             const typename Tile::Input* inputs) {
  Floats totals[kRows] = {};
  Tile::sum(job.cursor, inputs, job.groups, job.height, totals);
  FORERUN_UNROLL
  for (int row = 0; row < kRows; ++row) {
    float* out = job.out + row * job.stride;
    if (job.bias) totals[row] = add(totals[row], load(job.bias));
    store(job.accumulate ? add(load(out), totals[row]) : totals[row], out);
  }
}

template <class Tile, int kRows = Tile::kMaxRows>
FORERUN_INLINE void multiply_rows(int rows, const TileJob& job,
                                  const typename Tile::Input* inputs) {
  if (rows == kRows) return multiply_tile<Tile, kRows>(job, inputs);
  if constexpr (kRows > 1) multiply_rows<Tile, kRows - 1>(rows, job, inputs);
}

template <template <Format> class WideInput>
void multiply_panel(const Matrix& matrix, int panel, const Prepared& inputs, float* out,
                    size_t stride, bool accumulate) {
  with_tile<WideInput>(matrix.format, [&](auto tile) {
    using Tile = decltype(tile);
    const int height = tile_height(inputs.rows, Tile::kMaxRows);
    const int tiles = ceil_div(inputs.rows, Tile::kMaxRows);
    // One tile fetches just ahead of itself. Several each fetch a share of the next panel, or
    // memory would stand idle during all but the first.
    constexpr int kStep = Cursor::kStepsPerBlock;
    constexpr int kNear = kPrefetchBytes / kLineBytes / block_lines(Tile::kWeights);
    Matrix known = matrix;
    known.format = Tile::kWeights;  // lets the compiler work out the format's sizes
    const size_t pace = tiles == 1 ? kStep : kStep / tiles;
    const Cursor cursor = {block_at(known, panel, 0),
                           size_t(tiles == 1 ? kNear : inputs.groups) * kStep, kStep - pace};
    const float* bias = matrix.bias ? matrix.bias + panel * kLanes : nullptr;
    TileJob job = {cursor, inputs.groups, height, bias, nullptr, stride, accumulate};
    for (int row = 0; row < inputs.rows; row += height) {
      job.out = out + row * stride + panel * kLanes;
      multiply_rows<Tile>(smaller(height, inputs.rows - row), job,
                          first_group<Tile>(inputs, row, height));
      job.cursor.ahead += pace * inputs.groups;
    }
  });
}

template <template <Format> class WideInput>
void multiply(const Matrix& matrix, int group, const Prepared& inputs, float* out, size_t stride,
              bool accumulate) {
  for (int side = 0; side < kPanelsPerGroup; ++side) {
    multiply_panel<WideInput>(matrix, group * kPanelsPerGroup + side, inputs, out, stride,
                              accumulate);
  }
}

uint32_t read(const uint8_t* data, size_t bytes, int streams, bool prefetch) {
  const size_t length = bytes / streams / kLineBytes * kLineBytes;
  uint32_t sum = 0;
  for (size_t offset = 0; offset < length; offset += kLineBytes) {
    for (int stream = 0; stream < streams; ++stream) {
      const uint8_t* line = data + stream * length + offset;
      if (prefetch) fetch(line, kPrefetchBytes / streams);
      sum += *line;  // memory delivers the whole line
    }
  }
  return sum;
}

}  // namespace
}  // namespace forerun
