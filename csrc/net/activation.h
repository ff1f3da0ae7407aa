// The activations, for SIMD lanes and CUDA threads alike.
#pragma once

#include "net/architecture.h"
#include "pyacrl/lanes.h"

namespace pyacrl {

// A minimax fit of tanh(x) / x by a ratio of quartics in x^2; absolute error under 4e-7.
template <class Real>
PYACRL_HD Real fast_tanh(Real x) {
#ifdef PYACRL_GRID
  x = clip(x, -9, 9);
#else
  x = xsimd::min(xsimd::max(x, Real(-9)), Real(9));  // in this order both keep a NaN
#endif
  const Real z = x * x;
  const Real above =
      (((1.34198259e-8f * z + 2.06612653e-5f) * z + 3.49899624e-3f) * z + 0.133839804f) * z + 1.0f;
  const Real below =
      (((7.80473098e-7f * z + 3.29103864e-4f) * z + 2.5890207e-2f) * z + 0.467173019f) * z + 1.0f;
#ifdef __CUDA_ARCH__
  return __fdividef(x * above, below);
#else
  return x * above / below;
#endif
}

// `backward` gives the gradient before an activation, from the gradient after it and its output.
struct Tanh {
  // kRough: only as precise as TF32 products are.
  template <bool kRough = false, class Real>
  PYACRL_HD static Real forward(Real x) {
#ifdef __CUDA_ARCH__
    if constexpr (kRough) {
      asm("tanh.approx.f32 %0, %0;" : "+f"(x));
      return x;
    } else
#endif
      return fast_tanh(x);
  }
  template <class Real>
  PYACRL_HD static Real backward(Real gradient, Real output) {
    return gradient * (1.0f - output * output);
  }
};

struct Relu {
  template <bool kRough = false, class Real>
  PYACRL_HD static Real forward(Real x) {
    return at_least(x, 0);
  }
  template <class Real>
  PYACRL_HD static Real backward(Real gradient, Real output) {
    return select(output <= Real(0), Real(0), gradient);
  }
};

// Calls visit with the struct of that activation, so that loops are compiled for each.
template <class Visit>
PYACRL_HD void visit_activation(Activation activation, const Visit& visit) {
  switch (activation) {
#define PYACRL_ACTIVATION_CASE(name, Type) \
  case Activation::name: return visit(Type());
    PYACRL_ACTIVATIONS(PYACRL_ACTIVATION_CASE)
  }
}

}  // namespace pyacrl
