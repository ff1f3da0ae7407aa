// Layer norm's arithmetic, for SIMD lanes and CUDA threads alike. Each back end takes the sums.
#pragma once

#include "pyacrl/lanes.h"

namespace pyacrl {

// What a sample's values are multiplied by once their mean is taken off.
template <class Real>
PYACRL_HD Real norm_scale(Real variance) {
  // A variance that overflowed would give a scale of 0, and hide the fault.
  return 1.0f / sqrt(variance + 1e-5f) + (variance - variance);
}

// The gradient of one value, from that of its normed self, and from the sample's means of that
// gradient and of its product with the normed values.
template <class Real>
PYACRL_HD Real norm_gradient(Real of_normed, Real normed, Real scale, Real mean,
                             Real mean_product) {
  return scale * (of_normed - mean - normed * mean_product);
}

}  // namespace pyacrl
