#include "learn/plan_step.h"

#include "learn/optimizer.h"
#include "learn/step_count.h"
#include "pyacrl/parallel.h"

namespace pyacrl {

void plan_step(const Executor& executor, const Rollout& rollout, const OptimizerSettings& shared,
               double kl_limit, const float* measured, float* plan) {
  PrivateStepCount count(executor, shared);
  const OptimizerSettings optimizer = count.optimizer();
  for_each(executor, 1, 0, [=] PYACRL_KERNEL(Index) {
    Report& report = *rollout.report;
    for (int i = 0; i < kPlanSize; ++i) plan[i] = 0;
    if (is_halted(report)) return;
    double terms[kLossTerms];
    for (int k = 0; k < kLossTerms; ++k) terms[k] = measured[k];
    const double norm = measured[kLossTerms];
    report_minibatch(report, terms, 1, kl_limit);
    adapt_rate(optimizer, report, terms[kApproxKl]);
    if (is_halted(report) || !report_step(report, norm)) return;

    Descent descent = Descent::plan(optimizer, *optimizer.steps += 1);
    descent.clip_to(optimizer.max_grad_norm, norm);
    plan[0] = 1;
    plan[1] = descent.gradient_scale;
    plan[2] = descent.gain1;
    plan[3] = descent.gain2;
    plan[4] = descent.rate;
    plan[5] = descent.unbias;
  });
}

}  // namespace pyacrl
