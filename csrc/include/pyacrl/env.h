// What an environment's author includes. An environment is its dynamics and nothing else:
//
//   struct MyEnv {
//     static constexpr int kStateSize, kObservationSize, kActionSize;
//     static constexpr int kActionChoices;       // 0 for continuous actions
//     static constexpr double kStepNanoseconds;  // roughly; decides when threads pay
//     static EnvDescription describe();
//     Numbers keywords;
//     PYACRL_HD void reset(double* state, Pcg64& random, const Numbers& options) const;
//     template <class Real> PYACRL_HD Outcome<Real> step(Real* state, const Real* action) const;
//     template <class Real> PYACRL_HD void observe(const Real* state, Real* observation) const;
//   };
//
// `Real` is a double in a GPU thread and a SIMD vector of doubles on a CPU, so branch with
// `select`. Either function may be written for plain doubles instead, with ordinary `if`s, and is
// then called for one env at a time. Such a `step` may take a `Pcg64& random` as well.
#pragma once

#include "pyacrl/env_batch.h"
#include "pyacrl/lanes.h"
#include "pyacrl/pcg64.h"

namespace pyacrl {

template <class Real>
struct Outcome {
  Real reward;
  Mask<Real> terminated;
};

}  // namespace pyacrl
