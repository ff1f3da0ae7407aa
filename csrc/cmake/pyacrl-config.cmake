# What find_package(pyacrl) loads, after find_package(Python). pyacrl's own build includes it too,
# so an env built elsewhere gets the same back ends and flags.
include_guard(GLOBAL)

set(PYACRL_CUDA AUTO CACHE STRING "Build for CUDA: AUTO (if nvcc can), ON or OFF")
set(PYACRL_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "Its targets; one without -real adds PTX")
set(PYACRL_INSTRUCTION_SETS "avx2;avx512" CACHE STRING "x86-64 back ends to build beside baseline")
option(PYACRL_EMULATED_GRID "Build the CUDA kernels for the host too, for tests" OFF)

cmake_path(SET PYACRL_INCLUDE_DIR NORMALIZE "${CMAKE_CURRENT_LIST_DIR}/../include")

# Any change to a header makes a new version, so none can be forgotten.
file(GLOB pyacrl_headers "${PYACRL_INCLUDE_DIR}/pyacrl/*.h")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${pyacrl_headers})
set(pyacrl_digest "")
foreach(header IN LISTS pyacrl_headers)
  file(SHA256 "${header}" header_digest)
  string(SHA256 pyacrl_digest "${pyacrl_digest}${header_digest}")
endforeach()
string(SUBSTRING "${pyacrl_digest}" 0 12 pyacrl_digest)
set(PYACRL_HEADERS_DEFINITION "PYACRL_HEADERS=\"${pyacrl_digest}\"")

# xsimd has no wheel of its own; pythran's carries its headers.
if(NOT PYACRL_XSIMD_INCLUDE_DIR)
  find_package(xsimd 14 CONFIG QUIET)
  set(PYACRL_XSIMD_INCLUDE_DIR "${xsimd_INCLUDE_DIRS}")
endif()
if(NOT PYACRL_XSIMD_INCLUDE_DIR)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('pythran').submodule_search_locations[0])"
    OUTPUT_VARIABLE PYACRL_XSIMD_INCLUDE_DIR OUTPUT_STRIP_TRAILING_WHITESPACE
    COMMAND_ERROR_IS_FATAL ANY)
endif()

set(PYACRL_BACK_ENDS baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  foreach(name IN ITEMS avx2 avx512)
    if(name IN_LIST PYACRL_INSTRUCTION_SETS)
      list(APPEND PYACRL_BACK_ENDS ${name})
    endif()
  endforeach()
endif()
if(PYACRL_EMULATED_GRID)
  list(APPEND PYACRL_BACK_ENDS emulated_grid)
endif()
include("${CMAKE_CURRENT_LIST_DIR}/pyacrl-cuda.cmake")
pyacrl_choose_cuda(pyacrl_has_cuda)
if(pyacrl_has_cuda)
  set(CMAKE_CUDA_ARCHITECTURES "${PYACRL_CUDA_ARCHITECTURES}")
  enable_language(CUDA)
  if(CMAKE_VERSION VERSION_LESS 3.25.2)  # Debian 12's does not know that nvcc has C++20
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  endif()
  list(APPEND PYACRL_BACK_ENDS cuda)
endif()

# Compiles `target`'s sources for one of PYACRL_BACK_ENDS.
function(pyacrl_compile_for target back_end)
  target_include_directories(${target} PRIVATE "${PYACRL_INCLUDE_DIR}")
  set_target_properties(${target} PROPERTIES
    CXX_STANDARD 20 CXX_STANDARD_REQUIRED ON CUDA_STANDARD 20
    CXX_EXTENSIONS OFF CXX_SCAN_FOR_MODULES OFF
    CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  if(back_end MATCHES "emulated_grid|cuda")
    target_compile_definitions(${target} PRIVATE PYACRL_GRID)
  else()
    target_include_directories(${target} SYSTEM PRIVATE "${PYACRL_XSIMD_INCLUDE_DIR}")
  endif()
  if(back_end STREQUAL "cuda")
    set(options --extended-lambda -lineinfo)
  else()
    # Neither changes a result; they let loops with a select or a square root vectorise.
    set(options -fno-math-errno -fno-trapping-math)
  endif()
  if(back_end MATCHES "avx")
    list(APPEND options -mavx2 -mfma)
  endif()
  if(back_end STREQUAL "avx512")
    # GCC 12 warns of the deliberately undefined operands inside its own AVX-512 intrinsics.
    list(APPEND options -mavx512f -mavx512cd -mavx512dq -mavx512bw -mavx512vl
         -mprefer-vector-width=512
         "$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized$<SEMICOLON>-Wno-maybe-uninitialized>")
  endif()
  target_compile_options(${target} PRIVATE ${options})
endfunction()

# Envs round as NumPy does, with no fused multiply-add.
function(pyacrl_round_exactly source)
  set_source_files_properties("${source}" PROPERTIES COMPILE_OPTIONS
    "$<IF:$<COMPILE_LANGUAGE:CUDA>,--fmad=false,-ffp-contract=off>")
endfunction()

# pyacrl_add_env(<package> HEADER <file> STRUCT <name>) builds the env for each back end, and
# installs it as <package>/<back end>.so.
function(pyacrl_add_env package)
  cmake_parse_arguments(PARSE_ARGV 1 env "" "HEADER;STRUCT" "")
  cmake_path(ABSOLUTE_PATH env_HEADER)
  foreach(back_end IN LISTS PYACRL_BACK_ENDS)
    set(target ${package}_${back_end})
    set(source "${CMAKE_CURRENT_BINARY_DIR}/${package}.cpp")
    if(back_end STREQUAL "cuda")
      string(APPEND source .cu)
    endif()
    file(CONFIGURE OUTPUT "${source}" @ONLY CONTENT [[
#include "@env_HEADER@"
#include "pyacrl/env_driver.h"
#include "pyacrl/plugin.h"
PYACRL_EXPORT_ENV(@env_STRUCT@)
]])
    add_library(${target} MODULE "${source}")
    pyacrl_compile_for(${target} ${back_end})
    pyacrl_round_exactly("${source}")
    target_compile_definitions(${target} PRIVATE "${PYACRL_HEADERS_DEFINITION}")
    set_target_properties(${target} PROPERTIES
      PREFIX "" OUTPUT_NAME ${back_end} SUFFIX .so LIBRARY_OUTPUT_DIRECTORY ${package})
    install(TARGETS ${target} DESTINATION ${package})
  endforeach()
endfunction()

# pyacrl_add_host_env(<package> HEADER <file> STRUCT <name>) builds an env that is written against
# pyacrl/host/env.h, and installs it as <package>/host.so.
function(pyacrl_add_host_env package)
  cmake_parse_arguments(PARSE_ARGV 1 env "" "HEADER;STRUCT" "")
  cmake_path(ABSOLUTE_PATH env_HEADER)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import numpy as n; print(n.get_include(), n.__path__[0], sep=';')"
    OUTPUT_VARIABLE numpy OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  list(POP_FRONT numpy numpy_headers numpy_root)
  set(target ${package}_host)
  set(source "${CMAKE_CURRENT_BINARY_DIR}/${package}.cpp")
  file(CONFIGURE OUTPUT "${source}" @ONLY CONTENT [[
#include "@env_HEADER@"
#include "pyacrl/host/library.h"
PYACRL_EXPORT_HOST_ENV(@env_STRUCT@)
]])
  add_library(${target} MODULE "${source}")
  pyacrl_compile_for(${target} baseline)
  pyacrl_round_exactly("${source}")
  target_include_directories(${target} SYSTEM PRIVATE "${numpy_headers}")
  target_link_libraries(${target} PRIVATE "${numpy_root}/random/lib/libnpyrandom.a")
  set_target_properties(${target} PROPERTIES
    PREFIX "" OUTPUT_NAME host SUFFIX .so LIBRARY_OUTPUT_DIRECTORY ${package})
  install(TARGETS ${target} DESTINATION ${package})
endfunction()
