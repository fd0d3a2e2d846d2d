// The best few of a row of scores, with or without Gumbel noise.
#pragma once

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

// Best first; of equals, the lower token first. NaN and minus infinity are never returned. With a
// key, each score first gets noise that depends only on the key and the token.
std::vector<Ranked> top_k(const float* scores, int size, int k, std::optional<uint64_t> key);

}  // namespace forerun
