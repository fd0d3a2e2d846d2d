// Prefetches the patches of KV pages that attention will read next, while it works on earlier ones.
#pragma once

#include "../kernels.h"

namespace forerun {
namespace {

constexpr int kAttentionBlockPages = kAttentionBlockSize / kPageSlots;
// The steps in one sweep, which is a product's walk through one patch.
constexpr int kPatchSteps = kGroup / 2;

// Prefetches a quarter of each of the next four patches at a time. On Zen 3, at 4,000 tokens, one
// row's attention took 0.88 of the time that it took with one stream, and prefill was within 2%
// with an eighth of the prefetches. On Zen 4, prefetching into L2 took one row up to 1.3 times as
// long.
class KvPrefetcher {
  static constexpr int kStreams = 4;
  static constexpr int kPerStep = 2;  // the lines that a step reads
  static constexpr int kTurns = kPatchSteps * kPerStep / kStreams;
  static constexpr size_t kFraction = 256;  // offsets are fixed-point, in 1/256 of a byte

 public:
  // The prefetches of one sweep through a patch.
  struct Cursor {
    const uint8_t* streams[kStreams];
    size_t offset, pace;

    FORERUN_INLINE void step(int number) {
      FORERUN_UNROLL
      for (int i = number * kPerStep; i < (number + 1) * kPerStep; ++i) {
        prefetch_line<1>(streams[i % kStreams], offset / kFraction);
        if (i % kStreams == kStreams - 1) offset += pace;
      }
    }
  };

  explicit KvPrefetcher(const HeadCache& cache)
      : cache_(cache),
        chunks_(padded(cache.head_dim) / kGroup),
        patch_bytes_(piece_bytes(cache.head_dim, cache.quantised) / chunks_) {}

  // Empties the queue. From here on the prefetcher advances one patch every `sweeps` sweeps.
  void clear(int sweeps) {
    sweeps_ = sweeps;
    pace_ = patch_bytes_ / kStreams * kFraction / (sweeps * kTurns);
    count_ = at_ = sweep_ = 0;
  }

  // These two queue the patches of slots `first` to `end`, in reading order, up to one attention
  // block.
  void add_keys(int first, int end) {
    for (int page = 0, pages = pages_of(first, end); page < pages; ++page) {
      const uint8_t* piece = key_piece(cache_, first + page * kPageSlots);
      for (int chunk = 0; chunk < chunks_; ++chunk) add(piece + chunk * patch_bytes_);
    }
  }
  void add_values(int first, int end) {
    for (int chunk = 0, pages = pages_of(first, end); chunk < chunks_; ++chunk) {
      const size_t offset = values_offset(cache_) + chunk * patch_bytes_;
      for (int page = 0; page < pages; ++page)
        add(key_piece(cache_, first + page * kPageSlots) + offset);
    }
  }

  // Skips the first patches, so as to run that far ahead of the reads.
  void skip(int patches) { at_ = patches; }

  FORERUN_INLINE Cursor next_sweep() {
    Cursor cursor = {{}, pace_ * kTurns * sweep_, pace_};
    FORERUN_UNROLL
    for (int i = 0; i < kStreams; ++i) {
      const int patch = at_ + i;
      cursor.streams[i] =
          (patch < count_ ? patches_[patch] : reinterpret_cast<const uint8_t*>(patches_)) +
          (kStreams - 1 - i) * (patch_bytes_ / kStreams);
    }
    if (++sweep_ == sweeps_) sweep_ = 0, ++at_;
    return cursor;
  }

 private:
  static constexpr int kMaxPatches = 256;  // more than an attention block has at head_dim 256

  static int pages_of(int first, int end) {
    return smaller(ceil_div(larger(end - first, 0), kPageSlots), kAttentionBlockPages);
  }
  void add(const uint8_t* patch) {
    if (count_ < kMaxPatches) patches_[count_++] = patch;
  }

  const HeadCache& cache_;
  const int chunks_;
  const size_t patch_bytes_;
  size_t pace_;
  int sweeps_, count_, at_, sweep_;
  const uint8_t* patches_[kMaxPatches];
};

}  // namespace
}  // namespace forerun
