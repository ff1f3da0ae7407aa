// The scales that follow from moments of [count, means, variances]. A count of 0 changes nothing.
#pragma once

#include "pyacrl/executor.h"

namespace pyacrl {

void rescale_observations(const Executor&, const double* moments, Index size, double* scale);
void rescale_rewards(const Executor&, const double* return_moments, float* scale);

}  // namespace pyacrl
