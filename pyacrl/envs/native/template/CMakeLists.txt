cmake_minimum_required(VERSION 3.25)
project(@PACKAGE@ LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)

# pyacrl must be installed already. An isolated build hides it, so also ask the environment around
# the build: pip's is this same interpreter under -E, and uv's is the active one.
foreach(python IN ITEMS "${Python_EXECUTABLE}" "${Python_EXECUTABLE};-E" "$ENV{VIRTUAL_ENV}/bin/python")
  if(NOT installed)
    execute_process(COMMAND ${python} -m pyacrl new-env --cmake-dir
                    OUTPUT_VARIABLE installed OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  endif()
endforeach()
if(NOT installed AND NOT pyacrl_ROOT)
  message(FATAL_ERROR "Install pyacrl in this environment first, or set pyacrl_ROOT to the folder "
                      "that `pyacrl new-env --cmake-dir` prints.")
endif()
find_package(pyacrl CONFIG REQUIRED HINTS "${installed}")

@ADD_ENV@(@PACKAGE@ HEADER env.h STRUCT user::Env)
