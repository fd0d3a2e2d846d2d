// Integer products for AVX-512 with VNNI, its dot products of bytes and of 16-bit numbers.
#pragma once

#include "zmm.h"

namespace forerun {
namespace {

// Sums and totals take 24 to 28 of the 32 registers. On Zen 5, 14 rows of q8 took 1.17 times as
// long as 12, and broadcasts folded into the products up to 1.25 times.
constexpr int kWideRows = 12, kScaledRows = 6, kNarrowRows = 7, kNarrowByteRows = 7,
              kFloatRows = 12;
constexpr int kAttentionRows = 12, kPairedRows = 12;
// On Zen 5, 8 to 14 rows of q4 took 0.8 to 0.9 of the time with its scales folded in as it is read.
constexpr bool kFoldsInTiles = true;
constexpr int kFewestUnpackedRows = 16;
constexpr bool kSignedLevels = false;

// With its intrinsics, GCC 12 copies each sum to another register and back.
#if defined(__clang__) || defined(FORERUN_EMULATE)
#define FORERUN_DOT(name, sums, a, b) \
  sums = Words(_mm512_##name##_epi32(native(sums), native(a), native(b)))
#else
#define FORERUN_DOT(name, sums, a, b) asm("vp" #name " %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b))
#endif

}  // namespace
}  // namespace forerun

#include "vnni.h"
