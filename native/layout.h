// How weights lie in memory. The layout is the same for every instruction set.
//
// Functions here are static because this header is compiled with different instruction sets, and
// the linker must not pick the AVX-512 copy of one for everybody.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "formats.h"
#include "inlining.h"

namespace forerun {

// The version of packed weights on disk. Raise it with any change to their bytes.
constexpr int kLayoutVersion = 2;

// A matrix is a run of pairs of panels. A panel has kLanes outputs, one to a vector lane, so no sum
// crosses lanes. A weight block covers kGroup inputs of one panel, in 64-byte lines:
//   8 bits       8 lines of [16 lanes][4 inputs] bytes
//   4 to 6 bits  4 such lines, inputs 0 to 15 in the low nibbles and the rest in the high
//   bf16         16 lines of [16 lanes][2 inputs]
//   f16, f32     [32 inputs][16 lanes], in 16 or 32 lines
// Each block's lines are dealt to kPlanes planes, because a core reads several streams faster than
// one. There the lines of a pair's two sides alternate, in the order in which a tile reads them.
// Before the planes lie each block's extras: its scales, and then a line for each bit above the
// fourth. After those come the spans' scales. Inputs and outputs are padded with zeros to kGroup,
// so a row's last span may be short.
constexpr int kLanes = 16;                   // floats in a vector, and outputs in a panel
constexpr int kGroup = 32;                   // inputs in a group, and outputs in a pair of panels
constexpr int kSides = kGroup / kLanes;      // panels in a pair
constexpr int kSpanGroups = 8;               // groups in a span
constexpr int kSpan = kSpanGroups * kGroup;  // inputs in a span
constexpr int kQuads = kGroup / 4;           // runs of four inputs in a group
constexpr int kLineBytes = 64;               // a cache line
// On Zen 2, one row of q8 took 0.77 of the time with two planes, and 0.65 with four.
constexpr int kPlanes = 4;
constexpr int kHalvesBytes = kLanes * 2;  // one f16 for each lane

static constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }
static constexpr int padded(int size) { return ceil_div(size, kGroup) * kGroup; }
static constexpr int smaller(int a, int b) { return a < b ? a : b; }
static constexpr int larger(int a, int b) { return a > b ? a : b; }

static constexpr int block_lines(Format format) { return bits(format) < 8 ? 4 : bits(format); }
static constexpr int high_lines(Format format) { return bits(format) < 8 ? bits(format) - 4 : 0; }

static constexpr int scale_bytes(Format format) {
  return group_halves(format) * kHalvesBytes + group_factors(format) * kLanes;
}

static constexpr int extra_bytes(Format format) {
  return scale_bytes(format) + high_lines(format) * kLineBytes;
}

// For each lane of a span, an f16 for the scales, and perhaps one for the offsets.
static constexpr int span_scale_bytes(Format format) { return span_halves(format) * kHalvesBytes; }

// The bytes that one weight block has in one plane.
static constexpr size_t share_bytes(Format format) {
  return block_lines(format) / kPlanes * kLineBytes;
}

static constexpr size_t blocks_in(int outputs, int inputs) {
  return size_t(padded(outputs) / kLanes) * ceil_div(inputs, kGroup);
}

// The extra lines keep the planes' current lines in different cache sets.
static constexpr size_t plane_bytes(Format format, int outputs, int inputs) {
  return blocks_in(outputs, inputs) * share_bytes(format) + 13 * kLineBytes;
}

// The size of the extras and the spans' scales, which come before the planes.
static constexpr size_t preamble_bytes(Format format, int outputs, int inputs) {
  const size_t spans = size_t(padded(outputs) / kLanes) * ceil_div(inputs, kSpan);
  const size_t bytes =
      blocks_in(outputs, inputs) * extra_bytes(format) + spans * span_scale_bytes(format);
  return (bytes + kLineBytes - 1) / kLineBytes * kLineBytes;
}

static constexpr size_t packed_bytes(Format format, int outputs, int inputs) {
  return preamble_bytes(format, outputs, inputs) + kPlanes * plane_bytes(format, outputs, inputs);
}

// A view of packed weights. Its creator keeps the memory alive.
struct Matrix {
  Format format;
  int outputs;
  int inputs;
  const uint8_t* data;
  const float* bias;  // padded(outputs) values, or null
  int count = 1;      // matrices (and biases) stored back to back, as for experts
};

static FORERUN_INLINE Matrix matrix_at(const Matrix& stack, int index) {
  return {stack.format, stack.outputs, stack.inputs,
          stack.data + index * packed_bytes(stack.format, stack.outputs, stack.inputs),
          stack.bias ? stack.bias + size_t(index) * padded(stack.outputs) : nullptr};
}

// Pointers to the weights of one panel for one group of inputs.
struct WeightBlock {
  const uint8_t* lines;  // in the first plane
  const uint8_t* extras;
  const uint8_t* span_scales;
  size_t plane_bytes;
};

static FORERUN_INLINE WeightBlock block_at(const Matrix& matrix, int panel, int group) {
  const Format format = matrix.format;
  const auto index = [&](int size, int at) {
    return (size_t(panel / kSides) * ceil_div(matrix.inputs, size) + at) * kSides + panel % kSides;
  };
  const size_t plane = plane_bytes(format, matrix.outputs, matrix.inputs);
  const uint8_t* extras = matrix.data;
  const uint8_t* lines = extras + preamble_bytes(format, matrix.outputs, matrix.inputs);
  const uint8_t* spans = extras + blocks_in(matrix.outputs, matrix.inputs) * extra_bytes(format);
  const size_t side = panel % kSides;
  return {lines + (index(kGroup, group) - side) * share_bytes(format) + side * kLineBytes,
          extras + index(kGroup, group) * extra_bytes(format),
          spans + index(kSpan, group / kSpanGroups) * span_scale_bytes(format), plane};
}

// The weight block that lies `groups` groups and `sides` sides further on in the same span.
static FORERUN_INLINE WeightBlock neighbour(Format format, const WeightBlock& block, int groups,
                                            int sides) {
  const size_t blocks = size_t(groups) * kSides;
  return {block.lines + blocks * share_bytes(format) + sides * kLineBytes,
          block.extras + (blocks + sides) * extra_bytes(format),
          block.span_scales + sides * span_scale_bytes(format), block.plane_bytes};
}

static FORERUN_INLINE const uint8_t* line_of(Format format, const WeightBlock& block, int line) {
  const int per_plane = block_lines(format) / kPlanes;
  return block.lines + line / per_plane * block.plane_bytes +
         line % per_plane * kSides * kLineBytes;
}

// The line with a quad's fifth and sixth bits, and where in each byte they lie.
static FORERUN_INLINE const uint8_t* high_line_of(Format format, const WeightBlock& block,
                                                  int quad) {
  return block.extras + scale_bytes(format) + quad * high_lines(format) / 8 * kLineBytes;
}
static constexpr int high_shift(Format format, int quad) { return quad * high_lines(format) % 8; }

// The address of one weight in a float format.
static FORERUN_INLINE const uint8_t* float_at(Format format, const WeightBlock& block, int lane,
                                              int input) {
  if (format == Format::f32) return line_of(format, block, input) + lane * 4;
  const uint8_t* line = line_of(format, block, input / 2);
  return line + 2 * (format == Format::bf16 ? lane * 2 + input % 2 : input % 2 * kLanes + lane);
}

// Prefetches memory that another core may have used last. A store that misses stalls all later
// ones.
template <class Value>
static FORERUN_INLINE void prefetch_for_write(const Value* values, size_t count) {
  for (size_t at = 0; at < count; at += kLineBytes / sizeof(Value))
    __builtin_prefetch(values + at, 1);
}

template <class To, class From>
static FORERUN_INLINE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class Value>
static FORERUN_INLINE Value read_unaligned(const void* address) {
  Value value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

}  // namespace forerun
