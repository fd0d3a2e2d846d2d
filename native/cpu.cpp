#include "cpu.h"

#include <stdexcept>

// This is the only native file that may ask a particular system anything.
#if defined(FORERUN_X86)
#include <cpuid.h>
#elif defined(FORERUN_ARM) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace forerun {
namespace {

#if defined(FORERUN_X86)
#if defined(FORERUN_EMULATE_VNNI)
constexpr bool kEmulated = true;
#else
constexpr bool kEmulated = false;
#endif

void add_vector_kernels(std::vector<const Kernels*>& supported) {
  // These also check that the operating system saves the registers. Every AVX2 processor has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return;
  if (kEmulated || (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni"))) {
    supported.push_back(&kAvx512Kernels);
  }
#if defined(FORERUN_AVX_VNNI)
  unsigned features = 0, unused;
  __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
  if (kEmulated || (features >> 4 & 1)) supported.push_back(&kAvxVnniKernels);
#endif
  supported.push_back(&kAvx2Kernels);
  supported.push_back(&kAvx2TwinKernels);
}
#elif defined(FORERUN_ARM) && defined(__linux__)
void add_vector_kernels(std::vector<const Kernels*>& supported) {
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) supported.push_back(&kNeonKernels);
}
#elif defined(FORERUN_ARM) && defined(__APPLE__)
// Every Mac with an Arm processor has the dot products.
void add_vector_kernels(std::vector<const Kernels*>& supported) {
  supported.push_back(&kNeonKernels);
}
#else
void add_vector_kernels(std::vector<const Kernels*>&) {}
#endif

}  // namespace

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> supported;
  add_vector_kernels(supported);
  supported.push_back(&kScalarKernels);
  return supported;
}

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : supported_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this processor has no kernels named " + name);
}

}  // namespace forerun
