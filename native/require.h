#pragma once

#include <stdexcept>

namespace forerun {

// Throws unless `condition` holds. Python sees a ValueError.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace forerun
