#pragma once

#include "mlp/mlp.h"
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

template <Activation kKind, class Real>
PYACRL_HD Real activate(Real x) {
  if constexpr (kKind == Activation::tanh)
    return fast_tanh(x);
  else
    return at_least(x, 0);
}

// The gradient before an activation, from the gradient after it and the activation's output.
template <Activation kKind, class Real>
PYACRL_HD Real backpropagate(Real gradient, Real output) {
  if constexpr (kKind == Activation::tanh)
    return gradient * (1.0f - output * output);
  else
    return select(output <= Real(0), Real(0), gradient);
}

}  // namespace pyacrl
