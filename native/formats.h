// How weights are stored. Each format holds one of GGUF's types without loss.
//
// Functions here are static for the reason that layout.h gives.
#pragma once

#include <type_traits>

namespace forerun {

enum class Format { q8, q4, bf16, f16, f32, q4_1, q5, q5_1, q4_k, q5_k, q6_k };
constexpr int kFormats = 11;

// A quantised weight is scale * (level - zero_level) + offset. Each group of inputs has:
enum class Scaling {
  none,
  plain,          // a scale
  offset,         // a scale and an offset
  nested_offset,  // both, each a small integer times a factor that kNest groups share
  nested_halves,  // such a scale for each of its halves
};
constexpr int kNest = 8;

struct Traits {
  const char* name;
  int bits;
  Scaling scaling;
};

constexpr Traits kTraits[kFormats] = {
    {"q8", 8, Scaling::plain},           {"q4", 4, Scaling::plain},
    {"bf16", 16, Scaling::none},         {"f16", 16, Scaling::none},
    {"f32", 32, Scaling::none},          {"q4_1", 4, Scaling::offset},
    {"q5", 5, Scaling::plain},           {"q5_1", 5, Scaling::offset},
    {"q4_k", 4, Scaling::nested_offset}, {"q5_k", 5, Scaling::nested_offset},
    {"q6_k", 6, Scaling::nested_halves},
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
static constexpr bool is_nested(Format format) {
  return scaling(format) == Scaling::nested_offset || scaling(format) == Scaling::nested_halves;
}
static constexpr int zero_level(Format format) {
  return has_offsets(format) ? 0 : 1 << (bits(format) - 1);
}

// Calls `body` with the format as a type that converts to a constant.
template <int kIndex = 0, class Body>
static inline __attribute__((always_inline)) void with_format(Format format, Body body) {
  if (format == Format(kIndex)) return body(std::integral_constant<Format, Format(kIndex)>());
  if constexpr (kIndex + 1 < kFormats) with_format<kIndex + 1>(format, body);
}

}  // namespace forerun
