// One vocabulary for a plain number and a SIMD vector of them, so that arithmetic is written once.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>

#include "pyacrl/executor.h"

#ifndef PYACRL_GRID
#include <xsimd/xsimd.hpp>
#endif

namespace pyacrl {

inline constexpr double kPi = 3.141592653589793;

template <class Real>
concept Scalar = std::is_floating_point_v<Real>;

template <class Real>
inline constexpr int kLanes = 1;

template <class Real>
using Mask = decltype(Real() < Real());

template <class Real>
struct SinCos {
  Real sin, cos;
};

template <Scalar Real>
PYACRL_HD Real select(bool condition, Real yes, Real no) {
  return condition ? yes : no;
}
template <Scalar Real>
PYACRL_HD Real load(const Real* from) {
  return *from;
}
template <Scalar Real>
PYACRL_HD void store(Real* to, Real value) {
  *to = value;
}
template <Scalar Real>
PYACRL_HD SinCos<Real> sin_cos(Real angle) {
  return {std::sin(angle), std::cos(angle)};
}
using std::abs, std::cos, std::exp, std::log, std::nearbyint, std::sin, std::sqrt;

// Gymnasium does some steps in float32; rounding a float64 result gives the same number.
PYACRL_HD double round_to_float(double x) {
#ifndef __CUDA_ARCH__
  volatile  // GCC 12's vectoriser drops a plain round trip
#endif
      const float rounded = float(x);
  return rounded;
}

#ifdef PYACRL_GRID

template <class T>
using Vector = T;

#else

template <class T>
using Vector = xsimd::batch<T>;

template <class T>
inline constexpr int kLanes<Vector<T> > = int(Vector<T>::size);

template <class Real>
  requires(!Scalar<Real>)
PYACRL_HD Real load(const typename Real::value_type* from) {
  return Real::load_unaligned(from);
}
template <class T>
PYACRL_HD void store(T* to, Vector<T> value) {
  value.store_unaligned(to);
}
template <class T>
PYACRL_HD SinCos<Vector<T> > sin_cos(Vector<T> angle) {
  const auto [sine, cosine] = xsimd::sincos(angle);
  return {sine, cosine};
}
PYACRL_HD Vector<double> round_to_float(Vector<double> x) {
  constexpr std::uint64_t kDropped = (std::uint64_t(1) << 29) - 1;
  const auto bits = xsimd::bitwise_cast<std::uint64_t>(x);
  const auto to_nearest_even = bits + (kDropped >> 1) + ((bits >> 29) & std::uint64_t(1));
  return xsimd::bitwise_cast<double>(to_nearest_even & ~kDropped);
}

#endif

// These three keep a NaN in `x`, so that bad data is found and not hidden.
template <class Real>
PYACRL_HD Real at_least(Real x, std::type_identity_t<Real> low) {
  return select(x < low, low, x);
}
template <class Real>
PYACRL_HD Real at_most(Real x, std::type_identity_t<Real> high) {
  return select(x > high, high, x);
}
template <class Real>
PYACRL_HD Real clip(Real x, std::type_identity_t<Real> low, std::type_identity_t<Real> high) {
  return at_most(at_least(x, low), high);
}

// The same angle within [-pi, pi].
template <class Real>
PYACRL_HD Real wrap_angle(Real angle) {
  return angle - 2 * kPi * nearbyint(angle * (0.5 / kPi));
}

}  // namespace pyacrl
