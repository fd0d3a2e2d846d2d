# Puts the licences of the libraries that are linked into the module beside the wheel's own.
function(install_licence library file)
  install(FILES "${file}" DESTINATION "${SKBUILD_METADATA_DIR}/licenses/${library}")
endfunction()

file(GLOB_RECURSE nanobind_licence "${NB_DIR}/../nanobind-*.dist-info/LICENSE")
if(nanobind_licence)  # a distribution's own package keeps it elsewhere
  install_licence(nanobind "${nanobind_licence}")
  # nanobind's hash table has its licence only in its header's first comment.
  file(READ "${NB_DIR}/ext/robin_map/include/tsl/robin_map.h" header)
  string(REGEX MATCH "^[^#]+" notice "${header}")
  file(WRITE "${CMAKE_BINARY_DIR}/LICENSE" "${notice}")
  install_licence(robin_map "${CMAKE_BINARY_DIR}/LICENSE")
endif()

if(ZIG_TARGET)  # Zig links its own C++ library, and on Windows parts of its C library
  execute_process(COMMAND "${ZIG}" env OUTPUT_VARIABLE settings)
  string(REGEX REPLACE ".*zig_exe = \"([^\"]+)zig(.exe)?\".*" "\\1" zig_folder "${settings}")
  string(REPLACE "\\\\" "/" zig_folder "${zig_folder}")
  install_licence(zig "${zig_folder}LICENSE")
  foreach(library libcxx libcxxabi libunwind)
    install_licence(${library} "${zig_folder}lib/${library}/LICENSE.TXT")
  endforeach()
  if(WIN32)
    install_licence(mingw "${zig_folder}lib/libc/mingw/COPYING")
    install_licence(musl "${zig_folder}lib/libc/musl/COPYRIGHT")
  endif()
endif()
