// Action scaling is affine in each row of the head, so it is folded into the packed weights and
// taken out of their gradient. No pass over the samples knows of it.
#pragma once

#include "net/architecture.h"
#include "pyacrl/lanes.h"
#include "pyacrl/parallel.h"

namespace pyacrl {

// A row's output becomes shift + gain * output.
struct RowScale {
  float gain, shift;

  PYACRL_HD float weight(float value) const { return gain * value; }
  PYACRL_HD float bias(float value) const { return shift + gain * value; }
  PYACRL_HD float gradient(float of_packed) const { return gain * of_packed; }
};

// One RowScale for each row of the policy's head, as of the last refresh.
class HeadScales {
 public:
  HeadScales(const Executor& executor, const Architecture& architecture)
      : scaling_(architecture.scaling),
        head_(architecture.first_head()),
        count_(scaling_.scale || scaling_.offset ? architecture.towers[0].layers.back().outputs
                                                 : 0) {
    rows_.reserve(executor, count_);
  }

  // Null without action scaling.
  const RowScale* rows() const { return rows_.data(); }

  void refresh(const Executor& executor) {
    const ActionScaling scaling = scaling_;
    const HeadRows head = head_;
    RowScale* rows = rows_.data();
    if (!rows) return;
    for_each(executor, count_, 5, [=] PYACRL_KERNEL(Index row) {
      const Index mean = row - (head.policy + head.policy_outputs - head.means);
      const Index log_std = row - head.log_std;
      RowScale own{1, 0};
      if (mean >= 0 && mean < head.means)
        own = {scaling.scale ? scaling.scale[mean] : 1, scaling.offset ? scaling.offset[mean] : 0};
      else if (log_std >= 0 && scaling.scale)
        own.shift = log(scaling.scale[log_std]);
      rows[row] = own;
    });
  }

 private:
  ActionScaling scaling_;
  HeadRows head_;
  Index count_;
  Scratch<RowScale> rows_;
};

}  // namespace pyacrl
