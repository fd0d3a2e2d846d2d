// Top-k selection over a row of scores, with or without Gumbel noise.
#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <vector>

namespace forerun {

struct Ranked {
  int token;
  double score;
};

// The RNG key for the noise at one position of a seeded sequence.
uint64_t noise_key(uint64_t seed, uint64_t position);

// Returns the k best tokens, best first; ties go to the lower token. Minus infinity and scores
// under `floor` are never returned, and a NaN is returned alone. With a key, each remaining score
// first gets Gumbel noise that depends only on the key and the token.
std::vector<Ranked> top_k(const float* scores, int size, int k, std::optional<uint64_t> key,
                          float floor = -INFINITY);

}  // namespace forerun
