// The storage formats of weights. q8 and q4 are our own; each of the others holds one of GGUF's
// types without loss.
//
// Functions here are static for the reason that layout.h gives.
#pragma once

#include <cstdint>
#include <type_traits>

namespace forerun {

enum class Format {
  q8,
  q4,
  bf16,
  f16,
  f32,
  q8_0,
  q4_0,
  q4_1,
  q5,
  q5_1,
  q4_k,
  q5_k,
  q6_k,
  iq4_nl,
  iq4_xs,
  mxfp4
};
constexpr int kFormatCount = 16;

// A quantised weight is scale * (level - zero_level) + offset, where the level is its integer code.
// A group is 32 inputs, and a span is eight groups. Scaling says what each group has:
enum class Scaling {
  none,
  plain,          // a scale
  power,          // a scale that is a power of two, as a float's exponent
  offset,         // a scale and an offset
  nested,         // a scale that is a small integer times its span's scale
  nested_offset,  // a nested scale and a nested offset
  nested_halves,  // a nested scale for each half of the group
  nested_zero,    // a nested scale, and a zero level of its own
  rotated,        // only its span's scale; weights and inputs are rotated as hadamard.h says
};

// The lookup table of a format whose stored bits are indices. It is repeated to fill a vector.
struct alignas(64) LevelTable {
  constexpr LevelTable(const int8_t (&values)[16], int zero) {
    for (int i = 0; i < 64; ++i) bytes[i] = uint8_t(values[i % 16] + zero);
  }

  uint8_t bytes[64] = {};
};

constexpr LevelTable kIq4Levels = {
    {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}, 128};
// Twice the values of four-bit floats.
constexpr LevelTable kFp4Levels = {{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}, 16};

struct FormatTraits {
  const char* name;
  int bits;
  Scaling scaling;
  int table_bits = 0;  // bits of a level in the lookup table; 0 if there is no table
};

constexpr FormatTraits kTraits[kFormatCount] = {
    {"q8", 8, Scaling::rotated},         {"q4", 4, Scaling::nested_zero},
    {"bf16", 16, Scaling::none},         {"f16", 16, Scaling::none},
    {"f32", 32, Scaling::none},          {"q8_0", 8, Scaling::plain},
    {"q4_0", 4, Scaling::plain},         {"q4_1", 4, Scaling::offset},
    {"q5", 5, Scaling::plain},           {"q5_1", 5, Scaling::offset},
    {"q4_k", 4, Scaling::nested_offset}, {"q5_k", 5, Scaling::nested_offset},
    {"q6_k", 6, Scaling::nested_halves}, {"iq4_nl", 4, Scaling::plain, 8},
    {"iq4_xs", 4, Scaling::nested, 8},   {"mxfp4", 4, Scaling::power, 5},
};

static constexpr int bits(Format format) { return kTraits[int(format)].bits; }
static constexpr Scaling scaling(Format format) { return kTraits[int(format)].scaling; }
static constexpr bool is_float(Format format) { return scaling(format) == Scaling::none; }
static constexpr bool has_offsets(Format format) {
  return scaling(format) == Scaling::offset || scaling(format) == Scaling::nested_offset;
}
static constexpr int scales_per_group(Format format) {
  return scaling(format) == Scaling::nested_halves ? 2 : 1;
}
static constexpr bool has_span_scale(Format format) { return scaling(format) >= Scaling::nested; }
// A wide format's inputs share one scale in each span, so its products are summed as integers
// through the span. The other quantised formats are narrow: they scale each group's sum.
static constexpr bool is_wide(Format format) { return scaling(format) > Scaling::nested; }
static constexpr bool is_ggml(Format format) {
  return !is_float(format) && scaling(format) < Scaling::nested_zero;
}
static constexpr bool has_table(Format format) { return kTraits[int(format)].table_bits > 0; }
static constexpr const LevelTable& table_of(Format format) {
  return format == Format::mxfp4 ? kFp4Levels : kIq4Levels;
}
static constexpr int level_bits(Format format) {
  return has_table(format) ? kTraits[int(format)].table_bits : bits(format);
}
static constexpr int zero_level(Format format) {
  return has_offsets(format) ? 0 : 1 << (level_bits(format) - 1);
}

// A group stores its scale and offset either as f16 numbers ("halves") or as bytes ("factors").
// These functions count the halves and factors of a group, and the halves of a span.
static constexpr int group_halves(Format format) {
  return scaling(format) == Scaling::plain ? 1 : scaling(format) == Scaling::offset ? 2 : 0;
}
static constexpr int group_factors(Format format) {
  if (format == Format::q8) return 0;
  if (has_span_scale(format)) return scales_per_group(format) + has_offsets(format);
  return scaling(format) == Scaling::power;
}
static constexpr int span_halves(Format format) {
  return has_span_scale(format) ? 1 + has_offsets(format) : 0;
}

// A group of q4 has one byte: its scale less one in the low nibble, and its zero level in the high.
constexpr int kMaxQ4Scale = 16;

// Calls `body` with the format as a type that converts to a constant.
template <int kIndex = 0, class Body>
static inline __attribute__((always_inline)) void with_format(Format format, Body body) {
  if (format == Format(kIndex)) return body(std::integral_constant<Format, Format(kIndex)>());
  if constexpr (kIndex + 1 < kFormatCount) with_format<kIndex + 1>(format, body);
}

}  // namespace forerun
