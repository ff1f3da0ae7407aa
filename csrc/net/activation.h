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

// Relative error about 2e-7. Past 40 either way it levels off, which leaves no subnormal numbers.
template <class Real>
PYACRL_HD Real fast_exp(Real x) {
#ifdef PYACRL_GRID
  return exp(clip(x, -40, 40));
#else
  x = xsimd::min(xsimd::max(x, Real(-40)), Real(40));
  constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves a biased exponent in the low bits
  const Real shifted = x * 1.44269504f + kRounder, doublings = shifted - kRounder;
  const Real r = x - doublings * 0.693145752f - doublings * 1.42860677e-6f;
  const Real series =
      (((((r * (1.0f / 720) + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1.0f);
  return (series * r + 1.0f) *
         xsimd::bitwise_cast<float>(xsimd::bitwise_cast<std::int32_t>(shifted) << 23);
#endif
}

template <class Real>
PYACRL_HD Real sigmoid(Real x) {
  return 1.0f / (1.0f + fast_exp(-x));
}

// `backward` gives the gradient before an activation, from the gradient after it and its output.
struct FromOutput {
  static constexpr bool kKeepsSlope = false;
};

// Where the output does not tell the slope, `forward` gives that too, and `backward` takes it.
struct FromSlope {
  static constexpr bool kKeepsSlope = true;

  template <class Real>
  PYACRL_HD static Real backward(Real gradient, Real slope) {
    return gradient * slope;
  }
};

struct Identity : FromOutput {
  template <bool kRough = false, class Real>
  PYACRL_HD static Real forward(Real x) {
    return x;
  }
  template <class Real>
  PYACRL_HD static Real backward(Real gradient, Real) {
    return gradient;
  }
};

struct Tanh : FromOutput {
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

struct Relu : FromOutput {
  template <bool kRough = false, class Real>
  PYACRL_HD static Real forward(Real x) {
    return at_least(x, 0);
  }
  template <class Real>
  PYACRL_HD static Real backward(Real gradient, Real output) {
    return select(output <= Real(0), Real(0), gradient);
  }
};

struct Elu : FromOutput {
  template <bool kRough = false, class Real>
  PYACRL_HD static Real forward(Real x) {
    return select(x > Real(0), x, fast_exp(x) - 1.0f);
  }
  template <class Real>
  PYACRL_HD static Real backward(Real gradient, Real output) {
    return select(output > Real(0), gradient, gradient * output + gradient);
  }
};

struct Silu : FromSlope {
  template <class Real>
  PYACRL_HD static Real forward(Real x, Real& slope) {
    const Real gate = sigmoid(x), output = x * gate;
    slope = gate + output * (1.0f - gate);
    return output;
  }
};

// The normal tail is that of Abramowitz and Stegun, 26.2.17: absolute error under 1e-7.
struct Gelu : FromSlope {
  template <class Real>
  PYACRL_HD static Real forward(Real x, Real& slope) {
    const Real density = 0.39894228f * fast_exp(-0.5f * x * x);
    const Real t = 1.0f / (1.0f + 0.2316419f * abs(x));
    const Real tail =
        ((((1.33027443f * t - 1.82125598f) * t + 1.78147794f) * t - 0.356563782f) * t +
         0.31938153f) *
        (t * density);
    const Real below = select(x < Real(0), tail, 1.0f - tail);
    slope = below + x * density;
    return x * below;
  }
};

// Stores the activation of x at y, and at `slope` if its kind keeps one.
template <class Kind, bool kRough = false, class Real>
PYACRL_HD void activate(Real x, float* y, float* slope) {
  if constexpr (Kind::kKeepsSlope) {
    Real found;
    store(y, Kind::forward(x, found));
    store(slope, found);
  } else {
    store(y, Kind::template forward<kRough>(x));
  }
}

// Calls visit with the struct of that activation, so that loops are compiled for each.
template <class Visit>
PYACRL_HD void visit_activation(Activation activation, const Visit& visit) {
  switch (activation) {
#define PYACRL_ACTIVATION_CASE(name, Type) \
  case Activation::name: return visit(Type());
    PYACRL_ACTIVATIONS(PYACRL_ACTIVATION_CASE)
  }
}

inline bool keeps_slope(Activation activation) {
  return activation == Activation::silu || activation == Activation::gelu;
}

}  // namespace pyacrl
