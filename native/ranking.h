// The best few of a row of scores, with or without Gumbel noise.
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

// Names the noise of one position of one seeded text.
uint64_t noise_key(uint64_t seed, uint64_t position);

// Best first; of equals, the lower token first. Minus infinity and scores under the floor are never
// returned, and a NaN comes back alone. With a key, each of the others first gets noise that
// depends only on the key and the token.
std::vector<Ranked> top_k(const float* scores, int size, int k, std::optional<uint64_t> key,
                          float floor = -INFINITY);

}  // namespace forerun
