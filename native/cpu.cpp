#include "cpu.h"

#include <stdexcept>

#include "self_check.h"

// This is the only native file that may query a particular processor or operating system.
#if defined(FORERUN_X86)
#include <cpuid.h>
#if defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif
#elif defined(FORERUN_ARM) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace forerun {
namespace {

#if defined(FORERUN_X86)
#if defined(FORERUN_EMULATE)
constexpr bool kEmulated = true;
#else
constexpr bool kEmulated = false;
#endif

#if defined(FORERUN_AMX)
// Linux lets a process use AMX only after it has asked. The permission holds for all its threads.
bool may_use_amx() {
#if defined(__linux__)
  constexpr unsigned kTilesAndInt8 = 3u << 24;
  constexpr long kRequestPermission = 0x1023, kTileData = 18;  // older headers lack the names
  unsigned features = 0, unused;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
  return (features & kTilesAndInt8) == kTilesAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

bool amx_works() {
  static const bool works = (kEmulated || may_use_amx()) && agrees_with_scalar(kAmxKernels);
  return works;
}
#endif

void add_vector_kernels(std::vector<const Kernels*>& supported) {
  // The builtins also check that the operating system saves the registers. AVX2 implies F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return;
  const bool has_avx512 =
      kEmulated || (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512vl"));
  if (has_avx512 && (kEmulated || __builtin_cpu_supports("avx512vnni"))) {
#if defined(FORERUN_AMX)
    if (amx_works()) supported.push_back(&kAmxKernels);
#endif
    supported.push_back(&kAvx512Kernels);
  }
  if (has_avx512) supported.push_back(&kAvx512BwKernels);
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
  if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) return;
#if defined(FORERUN_I8MM)
  constexpr unsigned long kI8mm = 1 << 13;  // older headers lack the name
  if (getauxval(AT_HWCAP2) & kI8mm) supported.push_back(&kI8mmKernels);
#endif
  supported.push_back(&kNeonKernels);
}
#elif defined(FORERUN_ARM) && defined(__APPLE__)
// Every Mac with an Arm processor has the dot-product instructions.
void add_vector_kernels(std::vector<const Kernels*>& supported) {
  supported.push_back(&kNeonKernels);
}
#else
void add_vector_kernels(std::vector<const Kernels*>&) {}
#endif

}  // namespace

const bool kPrefetchesToL2 = [] {
#if defined(FORERUN_X86)
  unsigned version = 0, unused;
  __get_cpuid(1, &version, &unused, &unused, &unused);
  // The family of AMD's Zen 4. Zen 3 is in it too, but the AVX2 kernels never prefetch into L2.
  return (version >> 8 & 15) + (version >> 20 & 255) == 0x19;
#else
  return false;
#endif
}();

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
