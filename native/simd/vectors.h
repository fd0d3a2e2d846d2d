// Vectors of 16 lanes, made of the registers of whichever instruction set was included first.
#pragma once

namespace forerun {
namespace {

constexpr int kRegisterLanes = sizeof(IntReg) / 4;
constexpr int kRegisters = kLanes / kRegisterLanes;

// A register viewed as 16-bit or 8-bit numbers.
using Shorts = uint16_t __attribute__((vector_size(sizeof(IntReg))));
using Bytes = uint8_t __attribute__((vector_size(sizeof(IntReg))));

struct Floats {
  FloatReg registers[kRegisters];
};
// Arithmetic on Ints wraps around.
struct Ints {
  IntReg registers[kRegisters];
};

template <class Vector, class Make>
FORERUN_INLINE Vector each_register(Make make) {
  if constexpr (kRegisters == 1) {
    return {{make(0)}};
  } else if constexpr (kRegisters == 2) {
    return {{make(0), make(1)}};
  } else if constexpr (kRegisters == 4) {
    return {{make(0), make(1), make(2), make(3)}};
  } else {
    Vector made;
    for (int i = 0; i < kRegisters; ++i) made.registers[i] = make(i);
    return made;
  }
}

// A vector whose register number `i` is the expression.
#define FORERUN_EACH(Vector, ...) \
  each_register<Vector>([&]([[maybe_unused]] int i) FORERUN_LAMBDA { return __VA_ARGS__; })

FORERUN_INLINE Floats splat(float value) { return FORERUN_EACH(Floats, broadcast(value)); }
FORERUN_INLINE Floats load(const float* from) {
  return FORERUN_EACH(Floats, read_unaligned<FloatReg>(from + i * kRegisterLanes));
}
FORERUN_INLINE void store(const Floats& values, float* to) {
  using Unaligned __attribute__((aligned(4), may_alias)) = FloatReg;
  FORERUN_UNROLL
  for (int i = 0; i < kRegisters; ++i) reinterpret_cast<Unaligned*>(to)[i] = values.registers[i];
}
FORERUN_INLINE Floats add(const Floats& a, const Floats& b) {
  return FORERUN_EACH(Floats, a.registers[i] + b.registers[i]);
}
FORERUN_INLINE Floats sub(const Floats& a, const Floats& b) {
  return FORERUN_EACH(Floats, a.registers[i] - b.registers[i]);
}
FORERUN_INLINE Floats mul(const Floats& a, const Floats& b) {
  return FORERUN_EACH(Floats, a.registers[i] * b.registers[i]);
}
FORERUN_INLINE Floats mul_add(const Floats& a, const Floats& b, const Floats& c) {
  return FORERUN_EACH(Floats, fused_mul_add(a.registers[i], b.registers[i], c.registers[i]));
}
FORERUN_INLINE Floats maximum(const Floats& a, const Floats& b) {
  return FORERUN_EACH(Floats, maximum(a.registers[i], b.registers[i]));
}
FORERUN_INLINE Floats load_halves(const void* from) {
  return FORERUN_EACH(Floats,
                      read_halves(static_cast<const uint8_t*>(from) + 2 * i * kRegisterLanes));
}

// Swaps each lane with lane ^ kDistance.
template <int kDistance>
FORERUN_INLINE Floats swapped(const Floats& values) {
  if constexpr (kDistance < kRegisterLanes) {
    return FORERUN_EACH(Floats, swapped_lanes<kDistance>(values.registers[i]));
  } else {
    return FORERUN_EACH(Floats, values.registers[i ^ kDistance / kRegisterLanes]);
  }
}

// Reduces the lanes to one float, by repeatedly joining the upper half to the lower.
template <int kDistance = kLanes / 2, class Join>
FORERUN_INLINE float reduce(const Floats& values, Join join) {
  if constexpr (kDistance == 0) {
    return read_unaligned<float>(values.registers);
  } else {
    return reduce<kDistance / 2>(join(values, swapped<kDistance>(values)), join);
  }
}
FORERUN_INLINE float sum_lanes(const Floats& values) {
  return reduce(values, [](const Floats& a, const Floats& b) FORERUN_LAMBDA { return add(a, b); });
}
FORERUN_INLINE float highest_lane(const Floats& values) {
  return reduce(values,
                [](const Floats& a, const Floats& b) FORERUN_LAMBDA { return maximum(a, b); });
}

FORERUN_INLINE Ints splat_int(uint32_t value) { return FORERUN_EACH(Ints, broadcast(value)); }
FORERUN_INLINE Ints load_ints(const uint8_t* from) {
  return FORERUN_EACH(Ints, read_unaligned<IntReg>(from + i * sizeof(IntReg)));
}
FORERUN_INLINE Ints load_bytes(const uint8_t* from) {
  return FORERUN_EACH(Ints, read_bytes(from + i * kRegisterLanes));
}
FORERUN_INLINE Ints load_byte_pairs(const uint8_t* from) {
  return FORERUN_EACH(Ints, read_byte_pairs(from + 2 * i * kRegisterLanes));
}
FORERUN_INLINE Ints operator+(const Ints& a, const Ints& b) {
  return FORERUN_EACH(Ints, a.registers[i] + b.registers[i]);
}
FORERUN_INLINE Ints operator-(const Ints& a, const Ints& b) {
  return FORERUN_EACH(Ints, a.registers[i] - b.registers[i]);
}
FORERUN_INLINE Ints operator*(const Ints& a, const Ints& b) {
  return FORERUN_EACH(Ints, a.registers[i] * b.registers[i]);
}
FORERUN_INLINE Ints operator&(const Ints& a, uint32_t mask) {
  return FORERUN_EACH(Ints, a.registers[i] & mask);
}
FORERUN_INLINE Ints operator<<(const Ints& a, int bits) {
  return FORERUN_EACH(Ints, a.registers[i] << bits);
}
FORERUN_INLINE Ints operator>>(const Ints& a, int bits) {
  return FORERUN_EACH(Ints, a.registers[i] >> bits);
}
FORERUN_INLINE Ints pinned(const Ints& sums) {
  return FORERUN_EACH(Ints, pinned(sums.registers[i]));
}
FORERUN_INLINE Ints arranged(const Ints& pairs) {
  return FORERUN_EACH(Ints, arranged_pairs(pairs.registers[i]));
}
FORERUN_INLINE Ints add_pair_products(const Ints& sums, const Ints& right, const int16_t* left) {
  const auto pair = read_unaligned<uint32_t>(left);  // or clang reads it again for each register
  return FORERUN_EACH(Ints, add_pair_products(sums.registers[i], right.registers[i], pair));
}

FORERUN_INLINE Floats to_floats(const Ints& values) {
  return FORERUN_EACH(Floats, to_float_reg(values.registers[i]));
}
// as_floats and as_ints reinterpret the bits.
FORERUN_INLINE Floats as_floats(const Ints& values) {
  return FORERUN_EACH(Floats, bits_as<FloatReg>(values.registers[i]));
}
FORERUN_INLINE Ints as_ints(const Floats& values) {
  return FORERUN_EACH(Ints, bits_as<IntReg>(values.registers[i]));
}

// The bf16 in the low half of each lane, and that in the high half.
FORERUN_INLINE Floats low_bf16(const Ints& pairs) { return as_floats(pairs << 16); }
FORERUN_INLINE Floats high_bf16(const Ints& pairs) { return as_floats(pairs & 0xffff0000); }

// The address is added up as an integer, since it may lie past the end of the allocation.
template <int kCacheLevel = 1>
FORERUN_INLINE void prefetch_line(const uint8_t* base, size_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(base) + offset), 0, 4 - kCacheLevel);
}

}  // namespace
}  // namespace forerun
