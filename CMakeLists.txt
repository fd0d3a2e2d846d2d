cmake_minimum_required(VERSION 3.18...3.30)
project(forerun LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_native NOMINSIZE
  native/batch.cpp
  native/cpu.cpp
  native/kernels/scalar.cpp
  native/kv_cache.cpp
  native/model.cpp
  native/module.cpp
  native/pack.cpp
  native/pool.cpp
  native/ranking.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)

# Exactness rests on every operation rounding as written, so no contraction and no fast-math. The
# other two flags change no value; they let loops with comparisons vectorise.
target_compile_options(_native PRIVATE
  -O3 -ffp-contract=off -fno-fast-math -fno-trapping-math -fno-math-errno -Wall -Wextra)

# Only these files may use newer instructions, so that one build runs on any x86-64 processor.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  target_sources(_native PRIVATE native/kernels/avx2.cpp native/kernels/avx512.cpp)
  target_compile_definitions(_native PRIVATE FORERUN_X86)
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512vl -mavx512vnni -mprefer-vector-width=512)
  set_source_files_properties(native/kernels/avx2.cpp PROPERTIES COMPILE_OPTIONS "${avx2}")
  set_source_files_properties(native/kernels/avx512.cpp PROPERTIES COMPILE_OPTIONS "${avx512}")
endif()

# For tests on x86 processors without AVX-512: builds those kernels on SIMDe's slow imitation.
option(FORERUN_EMULATE_AVX512 "Emulate the AVX-512 intrinsics" OFF)
if(FORERUN_EMULATE_AVX512)
  target_compile_definitions(_native PRIVATE FORERUN_EMULATE_AVX512)
  set_source_files_properties(native/kernels/avx512.cpp PROPERTIES
    COMPILE_OPTIONS "${avx2};-O1;-Wno-psabi;-I${CMAKE_SOURCE_DIR}/tests/emulation")
endif()

install(TARGETS _native LIBRARY DESTINATION forerun)
