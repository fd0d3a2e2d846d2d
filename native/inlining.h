// Compiler hints that keep the kernels' tiles in registers. For the same reason the kernels' local
// structs are not const: GCC 12 keeps const ones in memory.
#pragma once

// In scalar, emulated and sanitised builds, unrolled tiles would take many minutes to compile.
#if defined(FORERUN_SCALAR) || defined(FORERUN_EMULATE) || defined(__SANITIZE_ADDRESS__)
#define FORERUN_INLINE inline
#define FORERUN_LAMBDA
#define FORERUN_KERNEL __attribute__((noinline))
#define FORERUN_UNROLL
#else
#define FORERUN_INLINE inline __attribute__((always_inline))
#define FORERUN_LAMBDA __attribute__((always_inline))
// A kernel is a separate function with no calls inside: a call would spill every vector register.
#define FORERUN_KERNEL __attribute__((noinline, flatten))
// Tiles live in registers only if every loop over them is unrolled.
#define FORERUN_UNROLL _Pragma("GCC unroll 32")
#endif
// Prevents unrolling, because a short loop that is unrolled first is never vectorised.
#define FORERUN_VECTORISE _Pragma("GCC unroll 1")
