// Which kernels this processor can run.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace forerun {

// The kernel tables that this processor can run, fastest first.
std::vector<const Kernels*> supported_kernels();

const Kernels& kernels_named(const std::string& name);

}  // namespace forerun
