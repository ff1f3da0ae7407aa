# Decides whether to build for CUDA, from PYACRL_CUDA and what the nvcc at hand can do.

# Sets `failure` to the compiler's complaint, or to nothing if it can build pyacrl's kernels.
function(pyacrl_probe_cuda nvcc failure)
  set(${failure} "" PARENT_SCOPE)
  set(options "")
  foreach(name IN ITEMS CUDA_COMPILER CUDA_HOST_COMPILER CUDA_FLAGS MAKE_PROGRAM TOOLCHAIN_FILE)
    if(CMAKE_${name})
      list(APPEND options "-DCMAKE_${name}=${CMAKE_${name}}")
    endif()
  endforeach()
  # Only a success is remembered, so that a mended toolkit is noticed.
  set(subject "${nvcc} for ${PYACRL_CUDA_ARCHITECTURES}")
  if(subject STREQUAL PYACRL_CUDA_PROBED)
    return()
  endif()

  set(folder "${CMAKE_BINARY_DIR}/CMakeFiles/pyacrl_cuda_probe")
  file(REMOVE_RECURSE "${folder}")
  execute_process(
    COMMAND "${CMAKE_COMMAND}" -S "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/cuda_probe" -B "${folder}"
            -G "${CMAKE_GENERATOR}" "-DCMAKE_CUDA_ARCHITECTURES=${PYACRL_CUDA_ARCHITECTURES}"
            ${options}
    RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output)
  if(status EQUAL 0)
    execute_process(COMMAND "${CMAKE_COMMAND}" --build "${folder}"
                    RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output)
  endif()
  if(status EQUAL 0)
    set(PYACRL_CUDA_PROBED "${subject}" CACHE INTERNAL "")
    return()
  endif()

  file(WRITE "${folder}.log" "${output}")
  string(REGEX MATCH "[^\n]*(fatal *:|error:|#error)[^\n]*" complaint "${output}")
  if(NOT complaint)
    string(REGEX MATCH "CMake Error[^\n]*\n[^\n]*" complaint "${output}")
  endif()
  string(STRIP "${complaint}" complaint)
  set(${failure} "${complaint}\n  The whole output is in ${folder}.log" PARENT_SCOPE)
endfunction()

# Sets `result` to whether to build for CUDA. With AUTO, what would be an error only skips it.
function(pyacrl_choose_cuda result)
  set(${result} OFF PARENT_SCOPE)
  string(TOUPPER "${PYACRL_CUDA}" wanted)
  if(NOT wanted)
    return()
  endif()

  # CMake's own order of search.
  if(CMAKE_CUDA_COMPILER)
    set(nvcc "${CMAKE_CUDA_COMPILER}")
  elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
    set(nvcc "$ENV{CUDACXX}")
  else()
    set(nvcc NOTFOUND)
    find_program(nvcc nvcc PATHS "$ENV{CUDA_PATH}/bin" NO_CACHE NO_CMAKE_SYSTEM_PATH)
  endif()
  if(NOT nvcc AND wanted STREQUAL "AUTO")
    message(STATUS "Building without CUDA: no nvcc was found")
    return()
  elseif(NOT nvcc)
    message(FATAL_ERROR "PYACRL_CUDA is ON, but no nvcc was found: put it on the PATH")
  endif()

  pyacrl_probe_cuda("${nvcc}" failure)
  string(CONCAT reason "${nvcc} cannot build pyacrl's kernels. They need CUDA 12 or newer, a host "
         "compiler that it accepts (CUDAHOSTCXX), and architectures that it knows "
         "(PYACRL_CUDA_ARCHITECTURES is ${PYACRL_CUDA_ARCHITECTURES}).\n  ${failure}")
  if(failure STREQUAL "")
    set(${result} ON PARENT_SCOPE)
  elseif(wanted STREQUAL "AUTO")
    message(WARNING "Building without CUDA: ${reason}")
  else()
    message(FATAL_ERROR "PYACRL_CUDA is ON, but ${reason}")
  endif()
endfunction()
