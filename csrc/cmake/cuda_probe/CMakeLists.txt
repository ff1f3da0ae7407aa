# Builds one kernel the way pyacrl does. A failure here, unlike in the real build, is not fatal.
cmake_minimum_required(VERSION 3.25)
project(cuda_probe LANGUAGES CUDA)

add_library(probe OBJECT probe.cu)
target_include_directories(probe PRIVATE ../../include)
target_compile_definitions(probe PRIVATE PYACRL_GRID)
target_compile_options(probe PRIVATE -std=c++20 --extended-lambda)
