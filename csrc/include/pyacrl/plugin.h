// How pyacrl meets an env that was built elsewhere: a shared library with these two functions.
#pragma once

#include "pyacrl/env_batch.h"

// C++ objects cross, so both sides need the same headers and the same standard library. CMake sets
// PYACRL_HEADERS to a digest of this folder.
#if defined(_LIBCPP_VERSION)
#define PYACRL_INTERFACE PYACRL_HEADERS " with libc++"
#elif _GLIBCXX_USE_CXX11_ABI && !defined(_GLIBCXX_DEBUG)
#define PYACRL_INTERFACE PYACRL_HEADERS " with libstdc++"
#else
#define PYACRL_INTERFACE PYACRL_HEADERS " with another standard library"
#endif

extern "C" {
__attribute__((visibility("default"))) const char* pyacrl_interface();
__attribute__((visibility("default"))) void pyacrl_env_type(pyacrl::EnvType*);
}

#define PYACRL_EXPORT_ENV(Env)                                \
  const char* pyacrl_interface() { return PYACRL_INTERFACE; } \
  void pyacrl_env_type(pyacrl::EnvType* type) { *type = pyacrl::env_type<Env>(); }
