# A toolchain file for Zig's clang, from the Python package ziglang. It brings the C and C++
# libraries of each system, so ZIG_TARGET may be any of them, such as aarch64-linux-gnu.2.28.
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ZIG_TARGET)
find_program(ZIG python-zig REQUIRED)
set(CMAKE_CXX_COMPILER "${ZIG}" c++ -target ${ZIG_TARGET})
set(CMAKE_AR "${ZIG}" CACHE FILEPATH "")
set(CMAKE_CXX_FLAGS_INIT -g0)  # Zig adds debugging information unless told otherwise

if(ZIG_TARGET MATCHES linux)
  set(zig_system Linux)
elseif(ZIG_TARGET MATCHES windows)
  set(zig_system Windows)
else()
  set(zig_system Darwin)
endif()
string(REGEX MATCH "^[^-]+" CMAKE_SYSTEM_PROCESSOR ${ZIG_TARGET})
set(CMAKE_SYSTEM_NAME ${zig_system})
