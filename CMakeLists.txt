# One extension module per back end. They share the compiled bindings and nothing else, so code
# built for one instruction set can never be linked into another's module.
cmake_minimum_required(VERSION 3.25)
project(pyacrl LANGUAGES CXX)

set(PYACRL_SANITIZE "" CACHE STRING "For example address,undefined or thread")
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

# The back ends and their flags, which envs built elsewhere share.
include(csrc/cmake/pyacrl-config.cmake)
install(DIRECTORY csrc/include csrc/cmake DESTINATION pyacrl)

include_directories(csrc csrc/include)
set(cxx_options -Wall -Wextra)
if(PYACRL_WERROR)
  list(APPEND cxx_options -Werror)
endif()
if(PYACRL_SANITIZE)
  list(APPEND cxx_options -fsanitize=${PYACRL_SANITIZE} -fno-sanitize-recover=all -g1 -O1)
  add_link_options(-fsanitize=${PYACRL_SANITIZE})
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${cxx_options}>")

# These hold no kernels, so every module shares them.
add_library(bindings OBJECT
  csrc/bindings/arrays.cpp csrc/bindings/encoding.cpp csrc/bindings/env_types.cpp
  csrc/bindings/envs.cpp csrc/bindings/learner.cpp csrc/bindings/network.cpp
  csrc/bindings/programs.cpp csrc/bindings/returns.cpp csrc/bindings/storage.cpp
  csrc/envs/program_driver.cpp
  csrc/net/architecture.cpp csrc/runtime/thread_chooser.cpp csrc/runtime/thread_pool.cpp)
target_link_libraries(bindings PUBLIC pybind11::headers Python::Module Threads::Threads
                      ${CMAKE_DL_LIBS})
set_source_files_properties(csrc/bindings/env_types.cpp PROPERTIES
                            COMPILE_DEFINITIONS "${PYACRL_HEADERS_DEFINITION}")

set(shared_kernels
  csrc/envs/built_in.cpp csrc/learn/learner.cpp csrc/learn/plan_step.cpp csrc/net/encoding.cpp
  csrc/returns/gae.cpp csrc/rollout/scales.cpp csrc/rollout/statistics.cpp csrc/rollout/storage.cpp
  csrc/runtime/device.cpp)
set(cpu_kernels
  csrc/learn/cpu/learner.cpp csrc/net/cpu/layers.cpp csrc/net/cpu/linear.cpp
  csrc/net/cpu/memory.cpp csrc/net/cpu/network.cpp csrc/net/cpu/norm.cpp csrc/net/cpu/tower.cpp
  csrc/rollout/cpu/collect.cpp)
set(grid_kernels csrc/learn/cuda/learner.cpp csrc/net/cuda/network.cpp csrc/rollout/cuda/collect.cpp)
pyacrl_round_exactly(csrc/envs/built_in.cpp)
pyacrl_round_exactly("${PROJECT_BINARY_DIR}/csrc/envs/built_in.cpp.cu")

foreach(name IN LISTS PYACRL_BACK_ENDS)
  # Kernels go in a library of their own: a module's entry point must run on any processor.
  set(kernels ${name}_kernels)
  add_library(${kernels} OBJECT)
  pyacrl_compile_for(${kernels} ${name})
  Python_add_library(_${name} MODULE WITH_SOABI csrc/bindings/module.cpp)
  target_compile_definitions(_${name} PRIVATE PYACRL_MODULE_NAME=_${name})
  target_link_libraries(_${name} PRIVATE bindings ${kernels})
  install(TARGETS _${name} DESTINATION pyacrl/native)

  if(name STREQUAL "cuda")
    # nvcc compiles the very same sources, each through a one-line .cu file.
    foreach(source IN LISTS shared_kernels grid_kernels)
      file(CONFIGURE OUTPUT "${source}.cu" CONTENT "#include \"${PROJECT_SOURCE_DIR}/${source}\"\n")
      target_sources(${kernels} PRIVATE "${PROJECT_BINARY_DIR}/${source}.cu")
    endforeach()
    target_compile_options(${kernels} PRIVATE -Xcompiler=-Wall,-Wextra
      $<$<BOOL:${PYACRL_WERROR}>:--Werror=all-warnings -Xcompiler=-Werror>)
    target_compile_definitions(_cuda PRIVATE PYACRL_MODULE_USES_CUDA)
  elseif(name STREQUAL "emulated_grid")
    target_sources(${kernels} PRIVATE ${shared_kernels} ${grid_kernels})
  else()
    target_sources(${kernels} PRIVATE ${shared_kernels} ${cpu_kernels})
    target_compile_options(${kernels} PRIVATE -ffp-contract=fast)
  endif()
endforeach()
