// How weights and KV pages lie in memory. The layout is the same for every instruction set.
//
// Functions here are static because this header is compiled with different instruction sets, and
// the linker must not pick the AVX-512 copy of one for everybody.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace forerun {

// Raise this with any change to the bytes that pack() writes: cached models are keyed by it.
constexpr int kLayoutVersion = 1;

// A matrix is a run of panels of kLanes outputs, one output per vector lane, so no sum crosses
// lanes. A panel is a run of blocks, each covering kGroup inputs in 64-byte lines:
//   q8    8 lines of [16 lanes][4 inputs] bytes, each weight + 128
//   q4    4 such lines, each weight + 8, inputs 0 to 15 in the low nibbles and the rest in the high
//   bf16  16 lines of [16 lanes][2 inputs]
// Each block's lines are dealt to kPlanes planes, and its 16 f16 scales go to one more, because a
// core reads several streams faster than one. Inputs and outputs are padded with zeros to kGroup.
enum class Format { q8, q4, bf16 };
constexpr int kFormats = 3;
constexpr int kLanes = 16;
constexpr int kGroup = 32;
constexpr int kQuads = kGroup / 4;
constexpr int kLineBytes = 64;
// On Zen 2, one row of q8 took 0.77 of the time with two planes, and 0.65 with four.
constexpr int kPlanes = 4;
constexpr int kScaleBytes = kLanes * 2;

// A KV page holds, for each layer and KV head, f16 keys as [dimension][slot] and then f16 values
// as [slot][dimension]. The dimension is padded to a multiple of kGroup.
constexpr int kPageSlots = 32;

static constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }
static constexpr int padded(int size) { return ceil_div(size, kGroup) * kGroup; }
static constexpr int smaller(int a, int b) { return a < b ? a : b; }
static constexpr int larger(int a, int b) { return a > b ? a : b; }

static constexpr int weight_offset(Format format) { return format == Format::q8 ? 128 : 8; }

static constexpr int block_lines(Format format) {
  return format == Format::bf16 ? 16 : (format == Format::q8 ? 8 : 4);
}

// One block's bytes in one plane.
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

static constexpr size_t packed_bytes(Format format, int outputs, int inputs) {
  return kPlanes * plane_bytes(format, outputs, inputs) +
         (format == Format::bf16 ? 0 : blocks_in(outputs, inputs) * kScaleBytes);
}

// A view of packed weights; whoever made it keeps the memory alive.
struct Matrix {
  Format format;
  int outputs;
  int inputs;
  const uint8_t* data;
  const float* bias;  // padded(outputs) values, or null
};

struct Block {
  const uint8_t* lines;  // in the first plane
  const uint8_t* scales;
  size_t plane_bytes;
};

static inline Block block_at(const Matrix& matrix, int panel, int group) {
  const size_t index = size_t(panel) * ceil_div(matrix.inputs, kGroup) + group;
  const size_t plane = plane_bytes(matrix.format, matrix.outputs, matrix.inputs);
  const size_t scales = matrix.format == Format::bf16 ? 0 : kPlanes * plane + index * kScaleBytes;
  return {matrix.data + index * share_bytes(matrix.format), matrix.data + scales, plane};
}

static inline const uint8_t* line_of(Format format, const Block& block, int line) {
  const int per_plane = block_lines(format) / kPlanes;
  return block.lines + line / per_plane * block.plane_bytes + line % per_plane * kLineBytes;
}

// A q8 or q4 weight, with its offset.
template <Format kFormat>
static inline int stored_level(const Block& block, int lane, int input) {
  const int byte = line_of(kFormat, block, input / 4 % block_lines(kFormat))[lane * 4 + input % 4];
  return kFormat == Format::q8 ? byte : byte >> (input / 16 * 4) & 15;
}

template <class To, class From>
static inline To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class Value>
static inline Value read_unaligned(const void* address) {
  Value value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

}  // namespace forerun
