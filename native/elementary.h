// Elementary functions that give the same float on every system. C libraries differ in the last bit
// of their results, which is lost when a double is rounded to a float.
#pragma once

#include <cmath>

namespace forerun {

inline float portable_exp(float x) { return float(std::exp(double(x))); }
inline float portable_log1p(float x) { return float(std::log1p(double(x))); }
inline float portable_cos(float x) { return float(std::cos(double(x))); }
inline float portable_sin(float x) { return float(std::sin(double(x))); }

}  // namespace forerun
