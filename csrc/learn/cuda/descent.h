// From the blocks' partial gradients to new weights, in two kernels with a thread per weight.
#pragma once

#include "learn/cuda/gradient.h"
#include "net/cuda/slots.h"

namespace pyacrl {

// What the first kernel tells the second, whose blocks must not read what one of them writes.
struct Verdict {
  bool goes_on;
  Descent descent;
};

// Block i sums the partials of 32 weights; one more block sums the loss terms and gives the
// verdict. With no partials, it takes the gradient and the terms that ranks have added up.
struct ReduceKernel {
  static constexpr int kWidth = 32, kSlices = kTeamThreads / kWidth;
  static constexpr int kSharedBytes = kTeamThreads * sizeof(float);

  Slots weights;
  Partials partials;
  int towers;
  Update update;
  Batch batch;
  Report* report;
  float* squares;  // one for each block of weights
  Verdict* verdict;
  float* joint_terms;  // null for one process alone

  PYACRL_HD float sum_slice(int tower, int offset, int slice, int slices) const {
    float sum = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 8
#endif
    for (int block = slice; block < partials.blocks; block += slices)
      sum += partials.of(tower, block)[offset];
    return sum;
  }

  PYACRL_HD void operator()(const Block& block) const {
    const int first = block.x * kWidth, count = int(least(kWidth, weights.count - first));
    if (count <= 0) return judge(block);
    block.each(kTeamThreads, [&](int i) {
      const Slot& slot = weights.slots[first + least(i % kWidth, count - 1)];
      block.shared[i] =
          sum_slice(slot.tower, Partials::kHeader + slot.partial, i / kWidth, kSlices);
    });
    block.each(count, [&](int i) {
      float sum = 0;
      for (int slice = 0; slice < kSlices; ++slice) sum += block.shared[slice * kWidth + i];
      const Slot& slot = weights.slots[first + i];
      if (partials.blocks > 0) *slot.parameter.gradient = weights.gradient(slot, sum);
      sum = *slot.parameter.gradient;
      block.shared[i] = sum * sum;
    });
    block.each(1, [&](int) {
      float sum = 0;
      for (int i = 0; i < count; ++i) sum += block.shared[i];
      squares[block.x] = sum;
    });
  }

  PYACRL_HD void judge(const Block& block) const {
    block.each(kLossTerms * kWidth + 1, [&](int i) {
      if (i == kLossTerms * kWidth) {
        verdict->descent = Descent::plan(update.optimizer, *update.optimizer.steps + 1);
        return;
      }
      block.shared[i] = 0;
      for (int tower = 0; tower < towers; ++tower)
        block.shared[i] += sum_slice(tower, i / kWidth, i % kWidth, kWidth);
    });
    block.each(1, [&](int) {
      double terms[kLossTerms] = {};
      for (int i = 0; i < kWidth; ++i)
        for (int k = 0; k < kLossTerms; ++k) terms[k] += block.shared[k * kWidth + i];
      for (int k = 0; joint_terms && k < kLossTerms; ++k) {
        if (partials.blocks > 0) joint_terms[k] = float(terms[k]);
        terms[k] = joint_terms[k];
      }
      const Index batch_size = batch.samples();
      verdict->goes_on = false;
      if (batch_size == 0 || (joint_terms && partials.blocks > 0)) return;
      if (!is_halted(*report)) report_minibatch(*report, terms, batch_size, update.kl_limit);
      if (adapt_rate(update.optimizer, *report, terms[kApproxKl] / double(batch_size)))
        verdict->descent = Descent::plan(update.optimizer, *update.optimizer.steps + 1);
      verdict->goes_on = !is_halted(*report);
    });
  }
};

// Every block adds up the same squares in the same order, and so finds the same norm.
struct DescendKernel {
  static constexpr int kSlices = 64, kSharedBytes = kSlices * sizeof(float);

  Slots weights;
  OptimizerSettings optimizer;
  Report* report;
  const float* squares;
  const Verdict* verdict;

  PYACRL_HD void operator()(const Block& block) const {
    if (!verdict->goes_on) return;
    block.each(kSlices, [&](int slice) {
      float sum = 0;
      for (int i = slice; i * ReduceKernel::kWidth < weights.count; i += kSlices) sum += squares[i];
      block.shared[slice] = sum;
    });
    const int first = block.x * kTeamThreads;
    block.each(int(least(kTeamThreads, weights.count - first)), [&](int i) {
      float total = 0;
      for (int slice = 0; slice < kSlices; ++slice) total += block.shared[slice];
      const float norm = sqrt(total);
      if (first + i == 0 && report_step(*report, norm)) *optimizer.steps += 1;
      if (!is_finite(norm)) return;
      Descent descent = verdict->descent;
      descent.clip_to(optimizer.max_grad_norm, norm);
      const Slot slot = weights.slots[first + i];
      weights.pack(slot, descent.apply<float>(slot.parameter, 0));
    });
  }
};

}  // namespace pyacrl
