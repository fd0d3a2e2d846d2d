#include "ranking.h"

#include <algorithm>
#include <cmath>

namespace forerun {
namespace {

constexpr double kLn2 = 0.6931471805599453;
// The noise for the uniform value nearest to one is 36.74.
constexpr double kMaxNoise = 37;
constexpr int kScanSize = 64;  // scores that one vectorised comparison can skip

// Output number `index` of the SplitMix64 generator that starts from `state`.
uint64_t split_mix(uint64_t state, uint64_t index) {
  uint64_t bits = state + (index + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

double gumbel(uint64_t bits) { return -std::log(-std::log((double(bits >> 12) + 0.5) * 0x1p-52)); }

// -log(-log u) <= -log(1 - u), and the leading ones of u bound that. Saves most logarithms.
double gumbel_bound(uint64_t bits) { return kLn2 * (__builtin_clzll(~bits | 1) + 2); }

bool any_above(const float* scores, int count, float floor) {
  int above = 0;
  for (int i = 0; i < count; ++i) above += !(scores[i] <= floor);
  return above > 0;
}

}  // namespace

uint64_t noise_key(uint64_t seed, uint64_t position) {
  return split_mix(split_mix(seed, 0), position);
}

std::vector<Ranked> top_k(const float* scores, int size, int k, std::optional<uint64_t> key,
                          float floor) {
  std::vector<Ranked> best;
  double to_beat = -INFINITY;
  const float under_floor = std::nextafter(floor, -INFINITY);
  for (int first = 0; first < size; first += kScanSize) {
    const int end = std::min(first + kScanSize, size);
    const float threshold = float(key ? to_beat - kMaxNoise : to_beat);
    if (!any_above(scores + first, end - first, std::max(threshold, under_floor))) continue;
    for (int token = first; token < end; ++token) {
      double score = scores[token];
      if (std::isnan(score)) return {{token, score}};
      if (score < floor) continue;
      if (key) {
        const uint64_t bits = split_mix(*key, token);
        if (!(score + gumbel_bound(bits) > to_beat)) continue;
        score += gumbel(bits);
      }
      if (!(score > to_beat)) continue;
      const auto worse = [&](const Ranked& other) { return other.score < score; };
      best.insert(std::find_if(best.begin(), best.end(), worse), {token, score});
      if (int(best.size()) > k) best.pop_back();
      if (int(best.size()) == k) to_beat = best.back().score;
    }
  }
  return best;
}

}  // namespace forerun
