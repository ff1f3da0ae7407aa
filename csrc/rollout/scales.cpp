#include "rollout/scales.h"

#include <cmath>

#include "pyacrl/parallel.h"

namespace pyacrl {

void rescale_observations(const Executor& executor, const double* moments, Index size,
                          double* scale) {
  for_each(executor, size, 5, [=] PYACRL_KERNEL(Index k) {
    if (moments[0] > 0) scale[k] = 1 / sqrt(moments[1 + size + k] + 1e-8);
  });
}

void rescale_rewards(const Executor& executor, const double* moments, float* scale) {
  for_each(executor, 1, 0, [=] PYACRL_KERNEL(Index) {
    // Returns that hardly vary are scaled by their size, and returns of zero are left alone.
    const double floor = 1e-4 * moments[1] * moments[1];
    const double variance = moments[2] > floor ? moments[2] : floor;
    if (moments[0] > 0) *scale = variance > 1e-60 ? float(1 / sqrt(variance)) : 1;
  });
}

}  // namespace pyacrl
