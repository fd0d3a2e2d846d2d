// The AMX instructions. They work on eight tile registers, each of up to 16 rows of 64 bytes.
//
// The wrappers use inline assembly, because GCC's intrinsics take only literal register numbers,
// and do not tell the optimiser which memory they read.
#pragma once

#include "../layout.h"

namespace forerun {
namespace {

struct alignas(64) TileConfig {
  uint8_t palette;
  uint8_t start_row;
  uint8_t reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

}  // namespace
}  // namespace forerun

#if defined(FORERUN_EMULATE)
#include <amx_model.h>
#else

namespace forerun {
namespace {

// Each thread has its own configuration. It is all zeros until one is loaded.
FORERUN_INLINE TileConfig tile_config() {
  TileConfig config;
  asm volatile("sttilecfg %0" : "=m"(config));
  return config;
}

FORERUN_INLINE void load_tile_config(const TileConfig& config) {
  asm volatile("ldtilecfg %0" : : "m"(config));
}

template <int kTile>
FORERUN_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

template <int kTile>
FORERUN_INLINE void load_tile(const void* from, size_t stride) {
  asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(kTile), "r"(from), "r"(stride) : "memory");
}

template <int kTile>
FORERUN_INLINE void store_tile(void* to, size_t stride) {
  asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(kTile), "r"(to), "r"(stride) : "memory");
}

// sums[row][lane] += left[row][4 * quad + i] * right[quad][4 * lane + i], for signed bytes.
template <int kSums, int kLeft, int kRight>
FORERUN_INLINE void add_tile_product() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
}

}  // namespace
}  // namespace forerun

#endif
