// Hints without which the kernels' tiles would not stay in registers. For the same reason their
// local structs are not const: GCC 12 keeps those in memory.
#pragma once

// Unrolled a lane at a time, or with checks, the tiles would take many minutes to compile.
#if defined(FORERUN_SCALAR) || defined(FORERUN_EMULATE) || defined(__SANITIZE_ADDRESS__)
#define FORERUN_INLINE inline
#define FORERUN_LAMBDA
#define FORERUN_KERNEL __attribute__((noinline))
#define FORERUN_UNROLL
#else
#define FORERUN_INLINE inline __attribute__((always_inline))
#define FORERUN_LAMBDA __attribute__((always_inline))
// A function of its own, that calls nothing: a call would spill every vector register.
#define FORERUN_KERNEL __attribute__((noinline, flatten))
// Tiles live in registers only if every loop over them is unrolled.
#define FORERUN_UNROLL _Pragma("GCC unroll 32")
#endif
// A short loop that is unrolled first is never vectorised.
#define FORERUN_VECTORISE _Pragma("GCC unroll 1")
