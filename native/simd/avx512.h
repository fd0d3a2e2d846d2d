// Integer products for AVX-512 with VNNI, its dot products of bytes and of 16-bit numbers.
#pragma once

#include "zmm.h"

namespace forerun {
namespace {

// At these tile heights, sums and totals take 24 to 28 of the 32 registers. On Zen 5, 14 rows of q8
// took 1.17 times as long as 12, and broadcasts folded into the products up to 1.25 times.
// Winograd's inner product, which trades half of the products for additions, gained only 5% there.
constexpr int kMaxWideRows = 12;
constexpr int kMaxScaledRows = 6;
constexpr int kMaxNarrowRows = 7;
constexpr int kMaxNarrowByteRows = 7;
constexpr int kMaxFloatRows = 12;
constexpr int kMaxAttentionRows = 12;
constexpr int kMaxPairedRows = 12;
// On Zen 5, 8 to 14 rows of q4 took 0.8 to 0.9 of the time with scales folded in as they are read.
constexpr bool kFoldsInTiles = true;
constexpr int kMinUnpackedRows = 16;
constexpr bool kSignedLevels = false;

// Inline assembly, because with intrinsics GCC 12 copies each sum to another register and back. It
// is volatile, or clang reorders a tile's products and spills their sums.
#if defined(FORERUN_EMULATE)
#define FORERUN_DOT(name, sums, a, b) \
  sums = IntReg(_mm512_##name##_epi32(native(sums), native(a), native(b)))
#else
#define FORERUN_DOT(name, sums, a, b) \
  asm volatile("vp" #name " %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b))
#endif

}  // namespace
}  // namespace forerun

#include "vnni.h"
