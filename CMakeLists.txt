cmake_minimum_required(VERSION 3.18...3.30)
project(forerun LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR
    "Forerun needs a C++17 compiler to be built from source. Install one (Debian and Ubuntu: "
    "apt install g++; Fedora: dnf install gcc-c++; macOS: xcode-select --install), or use a wheel.")
endif()
enable_language(CXX)
if(ZIG_TARGET)  # its archiver is a subcommand, which native/zig.cmake has no way to say
  set(CMAKE_CXX_ARCHIVE_CREATE "<CMAKE_AR> ar qcs <TARGET> <OBJECTS>")
  set(CMAKE_CXX_ARCHIVE_FINISH "")
endif()

option(FORERUN_TWIN_TEST "Build the kernels' own test, without Python, instead of the module" OFF)
option(FORERUN_EMULATE "Build the AVX-512, VNNI and AMX kernels on slow imitations, for that test" OFF)
option(FORERUN_EVERY_KERNEL "Fail if the compiler is too old for some kernels, as a wheel must" OFF)
option(FORERUN_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
include(CheckCXXCompilerFlag)
include(CheckCXXSourceCompiles)
find_package(Threads REQUIRED)

# Exactness rests on every operation rounding as written, so no contraction and no fast-math. The
# last two flags change no value; they let loops with comparisons vectorise.
add_compile_options(-O3 -fno-fast-math -ffp-contract=off -fno-trapping-math -fno-math-errno)
if(FORERUN_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

add_library(core STATIC
  native/batch.cpp
  native/cpu.cpp
  native/ggml.cpp
  native/kernels/scalar.cpp
  native/kv_cache.cpp
  native/layers/delta_net.cpp
  native/layers/dynamic_convolution.cpp
  native/layers/experts.cpp
  native/layers/gated_mlp.cpp
  native/layers/indexer.cpp
  native/layers/layer.cpp
  native/layers/layer_embedding.cpp
  native/layers/ngram_embedding.cpp
  native/layers/router.cpp
  native/layers/self_attention.cpp
  native/layers/short_convolution.cpp
  native/layers/streams.cpp
  native/layers/workspace.cpp
  native/model.cpp
  native/pack.cpp
  native/pool.cpp
  native/ranking.cpp
  native/recurrent_state.cpp
  native/self_check.cpp)
set_target_properties(core PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_compile_options(core PUBLIC -Wall -Wextra)
target_link_libraries(core PUBLIC Threads::Threads)

# Only kernel files get instruction-set flags, so one build runs on any CPU of its architecture.
function(add_kernels name)
  target_sources(core PRIVATE native/kernels/${name}.cpp)
  set_source_files_properties(native/kernels/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

function(add_kernels_if known name)
  if(known)
    string(TOUPPER ${name} macro)
    target_compile_definitions(core PRIVATE FORERUN_${macro})
    add_kernels(${name} ${ARGN})
  elseif(FORERUN_EVERY_KERNEL)
    message(FATAL_ERROR "This compiler cannot build the ${name} kernels; use a newer one.")
  endif()
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  # Allows PREFETCHW, which processors that lack it ignore.
  target_compile_options(core PRIVATE -mprfchw)
  set(avx_vnni -mavxvnni)
  set(avx512bw -mavx512f -mavx512bw -mavx512vl -mprefer-vector-width=512)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")  # GCC 12 warns about its own intrinsics
    list(APPEND avx512bw -Wno-uninitialized -Wno-maybe-uninitialized)
  endif()
  set(avx512 ${avx512bw} -mavx512vnni)
  if(FORERUN_EMULATE)
    target_compile_definitions(core PRIVATE FORERUN_EMULATE)
    set(avx_vnni -O0 -Wno-psabi -I${CMAKE_SOURCE_DIR}/tests/native/emulation)
    set(avx512bw ${avx_vnni})
    set(avx512 ${avx_vnni})
  endif()
  target_compile_definitions(core PRIVATE FORERUN_X86)
  if(CMAKE_CXX_COMPILER_ID MATCHES Clang)
    list(APPEND avx2 -mstackrealign)  # or spilled vectors may straddle cache lines
    set(source_order -mllvm -enable-misched=false)  # its reordering spills tiles of 16 registers
  endif()
  add_kernels(avx2 ${avx2} ${source_order})
  add_kernels(avx512bw ${avx2} ${avx512bw})
  add_kernels(avx512 ${avx2} ${avx512})
  check_cxx_compiler_flag(-mavxvnni knows_avx_vnni)
  add_kernels_if("${knows_avx_vnni}" avx_vnni ${avx2} ${avx_vnni} ${source_order})
  # AMX is written in assembly, so it needs no flag, but the assembler has to know it.
  check_cxx_source_compiles([[int main() { asm("tdpbssd %tmm2, %tmm1, %tmm0"); }]] knows_amx)
  if(FORERUN_EMULATE)
    set(knows_amx ON)
  endif()
  add_kernels_if("${knows_amx}" amx ${avx2} ${avx512})
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64|ARM64")
  target_compile_definitions(core PRIVATE FORERUN_ARM)
  set(neon -march=armv8.2-a+dotprod)
  if(ZIG_TARGET)
    set(neon -mcpu=generic+v8_2a+dotprod)
  endif()
  add_kernels(neon ${neon})
  check_cxx_compiler_flag(${neon}+i8mm knows_i8mm)
  add_kernels_if("${knows_i8mm}" i8mm ${neon}+i8mm)
endif()

if(FORERUN_TWIN_TEST)
  add_executable(twin tests/native/twin.cpp)
  target_include_directories(twin PRIVATE native)
  target_link_libraries(twin PRIVATE core)
else()
  find_package(Python 3.11 COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  if(NOT Python_FOUND)
    message(FATAL_ERROR "Forerun needs Python's headers to be built from source. Install them "
      "(Debian and Ubuntu: apt install python3-dev; Fedora: dnf install python3-devel).")
  endif()
  find_package(nanobind CONFIG REQUIRED)
  # With the stable ABI and libc++, nanobind's headers lack this one.
  add_compile_options(-include cstdio)
  nanobind_add_module(_native NOMINSIZE STABLE_ABI native/bindings/module.cpp)
  target_link_libraries(_native PRIVATE core)
  install(TARGETS _native LIBRARY DESTINATION forerun)
  if(SKBUILD)
    include(native/licences.cmake)
  endif()
endif()
