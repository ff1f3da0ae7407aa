#include "pyacrl/env_batch.h"
#include "pyacrl/lanes.h"
#include "pyacrl/parallel.h"

void probe(const pyacrl::Executor& executor, float* x) {
  pyacrl::for_each(executor, 1, 0, [=] PYACRL_KERNEL(pyacrl::Index i) { x[i] = 0; });
}
