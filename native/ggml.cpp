#include "ggml.h"

namespace forerun {
namespace {

constexpr uint16_t kSignBit = 0x8000;
constexpr uint16_t kNan = 0x7e00;

int block_bytes(Format format) {
  const int level_bytes = kGroup * bits(format) / 8;
  if (format == Format::mxfp4) return level_bytes + 1;
  if (format == Format::iq4_xs) return kSpanGroups * level_bytes + 8;
  if (!has_span_scale(format)) return level_bytes + (has_offsets(format) ? 4 : 2);
  return kSpanGroups * level_bytes + (has_offsets(format) ? 16 : 18);
}

// A 32-weight block has a scale, perhaps an offset, perhaps 32 fifth bits, and then bytes or
// nibbles.
WeightGroup from_small_block(Format format, const uint8_t* block) {
  WeightGroup group = {};
  const int header_bytes = has_offsets(format) ? 4 : 2;
  std::memcpy(group.halves, block, header_bytes);
  const uint32_t fifths = bits(format) == 5 ? read_unaligned<uint32_t>(block + header_bytes) : 0;
  const uint8_t* bytes = block + header_bytes + (bits(format) == 5 ? 4 : 0);
  for (int i = 0; i < kGroup; ++i) {
    group.levels[i] = bits(format) == 8
                          ? bytes[i] ^ 0x80
                          : (bytes[i % 16] >> (i / 16 * 4) & 15) | (fifths >> i & 1) << 4;
  }
  return group;
}

// A Q4_K or Q5_K block has two f16, twelve bytes of six-bit scales and minima, 32 bytes of fifth
// bits (Q5_K only), and nibbles.
WeightGroup from_q4_or_q5_k(Format format, const uint8_t* block, int index) {
  WeightGroup group = {};
  std::memcpy(group.halves, block, 4);
  group.halves[1] ^= kSignBit;  // the minimum is subtracted
  for (int which = 0; which < 2; ++which) {
    const int own = block[4 + 4 * which + index % 4], shared = block[12 + index % 4];
    group.factors[which] =
        int8_t(index < 4 ? own & 63 : (shared >> (4 * which) & 15) | own >> 6 << 4);
  }
  const bool five = bits(format) == 5;
  const uint8_t* nibbles = block + (five ? 48 : 16) + index / 2 * kGroup;
  for (int i = 0; i < kGroup; ++i) {
    const int fifth = five ? block[16 + i] >> index & 1 : 0;
    group.levels[i] = uint8_t((nibbles[i] >> (index % 2 * 4) & 15) | fifth << 4);
  }
  return group;
}

// A Q6_K block has 128 bytes of nibbles, 64 of upper bits, 16 scales and an f16. The block's two
// halves are interleaved separately.
WeightGroup from_q6_k(const uint8_t* block, int index) {
  WeightGroup group = {};
  std::memcpy(group.factors, block + 192 + 2 * index, 2);
  std::memcpy(group.halves, block + 208, 2);
  const uint8_t* nibbles = block + index / 4 * 64 + index % 2 * kGroup;
  const uint8_t* uppers = block + 128 + index / 4 * kGroup;
  for (int i = 0; i < kGroup; ++i) {
    const int upper = uppers[i] >> (index % 4 * 2) & 3;
    group.levels[i] = uint8_t((nibbles[i] >> (index % 4 / 2 * 4) & 15) | upper << 4);
  }
  return group;
}

void read_nibbles(const uint8_t* bytes, WeightGroup& group) {
  for (int i = 0; i < kGroup; ++i) group.levels[i] = bytes[i % 16] >> (i / 16 * 4) & 15;
}

// An MXFP4 block has an exponent and nibbles. Our levels are doubled, so the exponent drops by one,
// and a scale of 2^-126 or less becomes zero.
WeightGroup from_mxfp4(const uint8_t* block) {
  WeightGroup group = {};
  group.factors[0] = int8_t(larger(block[0] - 1, 0));
  if (block[0] > 127 + 15) group.halves[0] = kNan;  // larger than any other format can hold
  read_nibbles(block + 1, group);
  return group;
}

// An IQ4_XS block has an f16, the upper two and the lower four bits of eight scales, and nibbles.
WeightGroup from_iq4_xs(const uint8_t* block, int index) {
  WeightGroup group = {};
  std::memcpy(group.halves, block, 2);
  const int upper = read_unaligned<uint16_t>(block + 2) >> (2 * index) & 3;
  group.factors[0] = int8_t((upper << 4 | (block[4 + index / 2] >> (index % 2 * 4) & 15)) - 32);
  read_nibbles(block + 8 + index * kGroup / 2, group);
  return group;
}

}  // namespace

size_t ggml_row_bytes(Format format, int inputs) {
  return size_t(inputs / ggml_block_inputs(format)) * block_bytes(format);
}

WeightGroup ggml_group(Format format, const uint8_t* row, int group) {
  const int index = has_span_scale(format) ? group / kSpanGroups : group;
  const uint8_t* block = row + size_t(index) * block_bytes(format);
  if (format == Format::mxfp4) return from_mxfp4(block);
  if (format == Format::iq4_xs) return from_iq4_xs(block, group % kSpanGroups);
  if (!has_span_scale(format)) return from_small_block(format, block);
  return has_offsets(format) ? from_q4_or_q5_k(format, block, group % kSpanGroups)
                             : from_q6_k(block, group % kSpanGroups);
}

}  // namespace forerun
