# One extension module per back end. They share the compiled bindings and nothing else, so code
# built for one instruction set can never be linked into another's module.
cmake_minimum_required(VERSION 3.25)
project(pyacrl LANGUAGES CXX)

set(PYACRL_CUDA AUTO CACHE STRING "Build the CUDA module: AUTO (if nvcc is found), ON or OFF")
set(PYACRL_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "Its targets; one without -real adds PTX")
set(PYACRL_INSTRUCTION_SETS "avx2;avx512" CACHE STRING "x86-64 modules to build beside baseline")
set(PYACRL_SANITIZE "" CACHE STRING "For example address,undefined or thread")
option(PYACRL_EMULATED_GRID "Build the CUDA kernels for the host too, for tests" OFF)
option(PYACRL_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

# xsimd has no wheel of its own; pythran's carries its headers.
if(NOT PYACRL_XSIMD_INCLUDE_DIR)
  find_package(xsimd 14 CONFIG QUIET)
endif()
if(PYACRL_XSIMD_INCLUDE_DIR)
  set(xsimd_include "${PYACRL_XSIMD_INCLUDE_DIR}")
elseif(xsimd_FOUND)
  set(xsimd_include "${xsimd_INCLUDE_DIRS}")
else()
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('pythran').submodule_search_locations[0])"
    OUTPUT_VARIABLE xsimd_include OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()

include_directories(csrc csrc/include)
# Neither math flag changes a result; they let loops with a select or a square root vectorise.
set(cxx_options -Wall -Wextra -fno-math-errno -fno-trapping-math)
if(PYACRL_WERROR)
  list(APPEND cxx_options -Werror)
endif()
if(PYACRL_SANITIZE)
  list(APPEND cxx_options -fsanitize=${PYACRL_SANITIZE} -fno-sanitize-recover=all -g1 -O1)
  add_link_options(-fsanitize=${PYACRL_SANITIZE})
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${cxx_options}>")

add_library(bindings OBJECT
  csrc/bindings/arrays.cpp csrc/bindings/envs.cpp csrc/bindings/mlp.cpp csrc/bindings/returns.cpp
  csrc/bindings/storage.cpp csrc/runtime/thread_pool.cpp)
target_link_libraries(bindings PUBLIC pybind11::headers Python::Module Threads::Threads)

set(shared_kernels
  csrc/envs/built_in.cpp csrc/returns/gae.cpp csrc/rollout/statistics.cpp csrc/rollout/storage.cpp
  csrc/mlp/plan_step.cpp)
# Envs round as NumPy does, with no fused multiply-add.
set_source_files_properties(csrc/envs/built_in.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)

# Kernels go in a library of their own: a module's entry point must run on any processor.
function(add_back_end name)
  add_library(${name}_kernels OBJECT ${ARGN})
  Python_add_library(_${name} MODULE WITH_SOABI csrc/bindings/module.cpp)
  target_compile_definitions(_${name} PRIVATE PYACRL_MODULE_NAME=_${name})
  target_link_libraries(_${name} PRIVATE bindings ${name}_kernels)
  install(TARGETS _${name} DESTINATION pyacrl/native)
endfunction()

function(add_cpu_back_end name)
  add_back_end(${name} ${shared_kernels} csrc/mlp/cpu/mlp.cpp csrc/mlp/cpu/tower.cpp)
  target_include_directories(${name}_kernels SYSTEM PRIVATE "${xsimd_include}")
  target_compile_options(${name}_kernels PRIVATE -ffp-contract=fast ${ARGN})
endfunction()

add_cpu_back_end(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  if(avx2 IN_LIST PYACRL_INSTRUCTION_SETS)
    add_cpu_back_end(avx2 -mavx2 -mfma)
  endif()
  if(avx512 IN_LIST PYACRL_INSTRUCTION_SETS)
    add_cpu_back_end(avx512 -mavx2 -mfma -mavx512f -mavx512cd -mavx512dq -mavx512bw -mavx512vl
                     -mprefer-vector-width=512)
    # GCC 12 warns of the deliberately undefined operands inside its own AVX-512 intrinsics.
    target_compile_options(avx512_kernels PRIVATE
      $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>)
  endif()
endif()

if(PYACRL_EMULATED_GRID)
  add_back_end(emulated_grid ${shared_kernels} csrc/cuda/mlp.cpp)
  target_compile_definitions(emulated_grid_kernels PRIVATE PYACRL_GRID)
endif()

if(PYACRL_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  set(PYACRL_CUDA "${CMAKE_CUDA_COMPILER}")
endif()
if(PYACRL_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES "${PYACRL_CUDA_ARCHITECTURES}")
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  enable_language(CUDA)
  # nvcc compiles the very same sources, each through a one-line .cu file.
  foreach(source IN LISTS shared_kernels ITEMS csrc/cuda/mlp.cpp)
    file(CONFIGURE OUTPUT "${source}.cu" CONTENT "#include \"${PROJECT_SOURCE_DIR}/${source}\"\n")
    list(APPEND cuda_kernels "${PROJECT_BINARY_DIR}/${source}.cu")
  endforeach()
  add_back_end(cuda ${cuda_kernels})
  set_source_files_properties("${PROJECT_BINARY_DIR}/csrc/envs/built_in.cpp.cu"
                              PROPERTIES COMPILE_OPTIONS --fmad=false)
  target_compile_definitions(cuda_kernels PRIVATE PYACRL_GRID)
  target_compile_options(cuda_kernels PRIVATE --extended-lambda -lineinfo -Xcompiler=-Wall,-Wextra
    $<$<BOOL:${PYACRL_WERROR}>:--Werror=all-warnings -Xcompiler=-Werror>)
  target_compile_definitions(_cuda PRIVATE PYACRL_MODULE_USES_CUDA)
endif()
