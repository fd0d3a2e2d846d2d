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
#elif defined(FORERUN_ARM) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace forerun {
namespace {

#if defined(FORERUN_X86)
#if defined(FORERUN_EMULATE)
constexpr bool kEmulated = true;
#else
constexpr bool kEmulated = false;
#endif

// Asked directly, since __builtin_cpu_supports finds nothing with Zig's runtime library.
struct Cpuid {
  explicit Cpuid(unsigned leaf, unsigned subleaf = 0) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// Sets of registers, which may be used only if the operating system saves them.
constexpr unsigned kYmm = 0x6, kZmm = 0xe6;

bool system_saves(unsigned registers) {
  if (!has_all(Cpuid(1).ecx, bit_OSXSAVE)) return false;
  unsigned saved, upper;
  asm("xgetbv" : "=a"(saved), "=d"(upper) : "c"(0));
  return has_all(saved, registers);
}

#if defined(FORERUN_AMX)
bool may_use_amx() {
  constexpr unsigned kTilesAndInt8 = 3u << 24, kTiles = 3u << 17;
  if (!has_all(Cpuid(7).edx, kTilesAndInt8) || !system_saves(kTiles)) return false;
#if defined(__linux__)
  // Linux wants to be asked first. The permission holds for all the process's threads.
  constexpr long kRequestPermission = 0x1023, kTileData = 18;  // older headers lack the names
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return true;
#endif
}

bool amx_works() {
  static const bool works = (kEmulated || may_use_amx()) && agrees_with_scalar(kAmxKernels);
  return works;
}
#endif

void add_vector_kernels(std::vector<const Kernels*>& supported) {
  const Cpuid basic(1), extended(7);
  if (!system_saves(kYmm) || !has_all(basic.ecx, bit_FMA | bit_F16C)) return;
  if (!has_all(extended.ebx, bit_AVX2)) return;
  const bool has_avx512 =
      kEmulated ||
      (system_saves(kZmm) && has_all(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512VL));
  if (has_avx512 && (kEmulated || has_all(extended.ecx, bit_AVX512VNNI))) {
#if defined(FORERUN_AMX)
    if (amx_works()) supported.push_back(&kAmxKernels);
#endif
    supported.push_back(&kAvx512Kernels);
  }
  if (has_avx512) supported.push_back(&kAvx512BwKernels);
#if defined(FORERUN_AVX_VNNI)
  if (kEmulated || has_all(Cpuid(7, 1).eax, bit_AVXVNNI)) supported.push_back(&kAvxVnniKernels);
#endif
  supported.push_back(&kAvx2Kernels);
  supported.push_back(&kAvx2TwinKernels);
}
#elif defined(FORERUN_ARM) && (defined(__linux__) || defined(__APPLE__))
#if defined(__linux__)
bool has_dot_products() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }

[[maybe_unused]] bool has_i8mm() {
  constexpr unsigned long kI8mm = 1 << 13;  // older headers lack the name
  return getauxval(AT_HWCAP2) & kI8mm;
}
#else
bool has_dot_products() { return true; }  // every Mac with an Arm processor

// Apple's processors have it from the M2 on.
[[maybe_unused]] bool has_i8mm() {
  int present = 0;
  size_t size = sizeof present;
  return !sysctlbyname("hw.optional.arm.FEAT_I8MM", &present, &size, nullptr, 0) && present;
}
#endif

void add_vector_kernels(std::vector<const Kernels*>& supported) {
  if (!has_dot_products()) return;
#if defined(FORERUN_I8MM)
  if (has_i8mm()) supported.push_back(&kI8mmKernels);
#endif
  supported.push_back(&kNeonKernels);
}
#else
void add_vector_kernels(std::vector<const Kernels*>&) {}
#endif

}  // namespace

const bool kPrefetchesToL2 = [] {
#if defined(FORERUN_X86)
  const unsigned version = Cpuid(1).eax;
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
