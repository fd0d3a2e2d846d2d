// The primitives on registers of one lane: the fallback, and the twin that tests compare others
// with. Every instruction set has these same functions.
#pragma once

#define FORERUN_SCALAR
#include "../rounding.h"

namespace forerun {
namespace {

// How far ahead weights are fetched into the first cache, or where kFetchesFar into the second.
constexpr int kPrefetchBytes = 2048, kFarPrefetchBytes = 0;
constexpr int kRegisterCount = 16;

// The most rows of a tile: with one sum for each output, with a group's sum beside a span's, for
// narrow formats of under 8 bits and of 8, for floats, and in attention.
constexpr int kWideRows = 4, kScaledRows = 4, kNarrowRows = 4, kNarrowByteRows = 4;
constexpr int kFloatRows = 4, kAttentionRows = 4;
// Tiles of up to so many rows span both panels of a pair. Taller ones take a panel at a time.
constexpr int kPairedRows = 2;
// Whether tiles multiply q4's levels by their scales as they read them, and from how many rows on a
// wide format is unpacked once for all tiles. The twin does neither.
constexpr bool kFoldsInTiles = false;
constexpr int kFewestUnpackedRows = INT32_MAX;

using Reals = float;
using Words = uint32_t;

inline Reals broadcast(float value) { return value; }
inline Words broadcast(uint32_t value) { return value; }
inline Reals fused(Reals a, Reals b, Reals c) { return __builtin_fmaf(a, b, c); }
// A NaN in `b` stays.
inline Reals most(Reals a, Reals b) { return a > b ? a : b; }
// Of signed integers.
inline Reals to_reals(Words words) { return float(int32_t(words)); }

inline Reals read_halves(const uint8_t* from) {
  return half_to_float(read_unaligned<uint16_t>(from));
}
// Signed bytes: one to each lane, or one to each half of a lane.
inline Words read_bytes(const uint8_t* from) { return uint32_t(int8_t(*from)); }
inline Words read_byte_pairs(const uint8_t* from) {
  return (read_bytes(from) & 0xffff) | read_bytes(from + 1) << 16;
}

// Each lane trades places with the one whose number differs by this bit.
template <int kDistance>
Reals swapped_lanes(Reals reals);

// Replaces each byte with its level.
inline Words looked_up(const Levels& table, Words places) {
  uint32_t levels = 0;
  for (int shift = 0; shift < 32; shift += 8) {
    levels |= uint32_t(table.bytes[places >> shift & 15]) << shift;
  }
  return levels;
}

// Each lane gains the products of its two signed 16-bit numbers with those at `left`. `right` has
// been through arranged_pairs.
inline Words arranged_pairs(Words pairs) { return pairs; }
inline Words add_pair_products(Words sums, Words right, const int16_t* left) {
  return sums + uint32_t(int16_t(right) * left[0]) + uint32_t(int16_t(right >> 16) * left[1]);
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
  // Where true, `add` also takes a small integer scale for each panel, at no cost.
  static constexpr bool kScales = false;

  // start(row) makes up for the zero level in all that is going to be added.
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
