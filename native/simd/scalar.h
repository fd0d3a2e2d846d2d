// The SIMD primitives, on registers of one lane: the fallback, and the reference that tests compare
// the other instruction sets with. Every instruction set defines these same names.
#pragma once

#define FORERUN_SCALAR
#include "../rounding.h"

namespace forerun {
namespace {

// How far ahead weights are prefetched into L1, or into L2 if kPrefetchesToL2. 0 means never L2.
constexpr int kL1PrefetchBytes = 2048;
constexpr int kL2PrefetchBytes = 0;
constexpr int kRegisterCount = 16;

// The maximum rows in each kind of register tile.
constexpr int kMaxWideRows = 4;        // with one sum for each output
constexpr int kMaxScaledRows = 4;      // with a group's sum beside the span's
constexpr int kMaxNarrowRows = 4;      // narrow formats of under 8 bits
constexpr int kMaxNarrowByteRows = 4;  // narrow formats of 8 bits
constexpr int kMaxFloatRows = 4;       // float formats
constexpr int kMaxAttentionRows = 4;   // queries in attention
// Tiles of up to this many rows span both panels of a pair. Taller tiles take a panel at a time.
constexpr int kMaxPairedRows = 2;
// Whether tiles multiply q4's levels by their scales as they read them.
constexpr bool kFoldsInTiles = false;
// From this many rows on, a wide format is unpacked once for all tiles. The scalar code never is.
constexpr int kMinUnpackedRows = INT32_MAX;

using FloatReg = float;
using IntReg = uint32_t;

inline FloatReg broadcast(float value) { return value; }
inline IntReg broadcast(uint32_t value) { return value; }
inline FloatReg fused_mul_add(FloatReg a, FloatReg b, FloatReg c) {
  return __builtin_fmaf(a, b, c);
}
// A NaN in `b` propagates.
inline FloatReg maximum(FloatReg a, FloatReg b) { return a > b ? a : b; }
// Converts lanes as signed integers.
inline FloatReg to_float_reg(IntReg words) { return float(int32_t(words)); }

inline FloatReg read_halves(const uint8_t* from) {
  return half_to_float(read_unaligned<uint16_t>(from));
}
// These two sign-extend bytes: one to each lane, or one to each half of a lane.
inline IntReg read_bytes(const uint8_t* from) { return uint32_t(int8_t(*from)); }
inline IntReg read_byte_pairs(const uint8_t* from) {
  return (read_bytes(from) & 0xffff) | read_bytes(from + 1) << 16;
}

// Swaps each lane with lane ^ kDistance.
template <int kDistance>
FloatReg swapped_lanes(FloatReg floats);

// Stops the compiler from regrouping a running integer sum into a tree, which spills registers.
inline IntReg pinned(IntReg sum) { return sum; }

// Replaces each byte with the table's level at that index.
inline IntReg lookup_levels(const LevelTable& table, IntReg indices) {
  uint32_t levels = 0;
  for (int shift = 0; shift < 32; shift += 8) {
    levels |= uint32_t(table.bytes[indices >> shift & 15]) << shift;
  }
  return levels;
}

// add_pair_products adds to each lane the products of its two signed 16-bit numbers with the two in
// `left`. `right` must have been through arranged_pairs.
inline IntReg arranged_pairs(IntReg pairs) { return pairs; }
inline IntReg add_pair_products(IntReg sums, IntReg right, uint32_t left) {
  return sums + uint32_t(int16_t(right) * int16_t(left)) +
         uint32_t(int16_t(right >> 16) * int16_t(left >> 16));
}

}  // namespace
}  // namespace forerun

#include "weights.h"

namespace forerun {
namespace {

// The exact integer products of a tile: some rows of inputs, times one or two panels. Each
// instruction set has this class too.
template <int kRows, int kPanels, Format kFormat>
class Sums {
 public:
  // If true, `add` also takes a small integer scale for each panel, at no cost.
  static constexpr bool kAppliesScales = false;

  // start(row) is the row's initial sum, which cancels the zero level in everything added later.
  template <class Start>
  explicit Sums(Start start) {
    for (int i = 0; i < kRows * kPanels; ++i) {
      sums_[i / kPanels][i % kPanels] = splat_int(start(i / kPanels));
    }
  }

  // Adds the products of one part of a group.
  template <int kPart, class Weights, class Input>
  void add(const Weights& weights, const Input* inputs, int group) {
    constexpr int kCount = kQuadsPerPart<kFormat>, kSize = 4 * kCount;
    int32_t values[kRows][kSize];
    for (int i = 0; i < kRows * kSize; ++i) {
      values[i / kSize][i % kSize] =
          inputs[i / kSize].value(group * kGroup + kPart * kSize + i % kSize);
    }
    for (int lane = 0; lane < kPanels * kLanes; ++lane) {
      uint32_t quads[kCount];
      for (int i = 0; i < kCount; ++i) {
        quads[i] = weights.levels(kPart * kCount + i, lane / kLanes, lane % kLanes);
      }
      const uint8_t* levels = reinterpret_cast<const uint8_t*>(quads);
      for (int row = 0; row < kRows; ++row) {
        uint32_t sum = 0;
        for (int i = 0; i < kSize; ++i) sum += uint32_t(levels[i] * values[row][i]);
        sums_[row][lane / kLanes].registers[lane % kLanes] += sum;
      }
    }
  }

  Ints at(int row, int side) const { return sums_[row][side]; }

 private:
  Ints sums_[kRows][kPanels];
};

}  // namespace
}  // namespace forerun
