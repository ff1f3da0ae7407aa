// One epoch's order of samples, with each minibatch's advantage statistics.
#pragma once

#include "learn/loss.h"
#include "rollout/sum_rows.h"

namespace pyacrl {

struct Batch {
  const std::uint32_t* samples;
  Index size;
  const double* sums;  // of the advantages and of their squares

  PYACRL_HD BatchScale scale(const Update& update) const {
    BatchScale scale{1 / float(size), 0, 1, float(update.optimizer.schedule->clip_range),
                     update.loss.ent_coef};
    if (const Steering* steering = update.optimizer.steering)
      scale.ent_coef *= float(steering->entropy_scale);
    if (update.loss.normalize_advantage && size > 1) {
      const double mean = sums[0] / double(size);
      const double variance = (sums[1] - sums[0] * mean) / double(size - 1);
      scale.advantage_mean = float(mean);
      scale.advantage_scale = float(1 / (sqrt(at_least(variance, 0)) + 1e-8));
    }
    return scale;
  }
};

class Epoch {
 public:
  Index batches() const { return ceil_div(count_, batch_size_); }

  Batch batch(Index i) const {
    const Index begin = i * batch_size_;
    return {order_.data() + begin, least(batch_size_, count_ - begin), sums_.data() + 2 * i};
  }

  // The order is that of `gather`: shuffled, unless one minibatch takes everything.
  void prepare(const Executor& executor, const Rollout& rollout, const Update& update,
               Index epoch) {
    const Selection selection = update.selection;
    const Index count = count_ = selection.count,
                size = batch_size_ = least(update.batch_size, count);
    const Index batches = this->batches(), parts = ceil_div(size, kOnGrid ? 8 : 2048);
    std::uint32_t* order = order_.reserve(executor, rollout.samples());
    double* sums = sums_.reserve(executor, 2 * parts * batches);
    const bool wants_sums = update.loss.normalize_advantage;

    for_each(executor, batches * parts, 3 * double(size / parts), [=] PYACRL_KERNEL(Index item) {
      const Index batch = item / parts, part = item % parts, begin = batch * size;
      const Part own(least(size, count - begin), part, parts);
      const Shuffle shuffle(epoch_key(*rollout.key, epoch), count);
      std::uint32_t* samples = order + begin;
      // Mixing first, alone, lets a CPU do it in vector lanes.
      for (Index i = own.begin; i < own.end; i += own.stride)
        samples[i] = batches > 1 ? shuffle.mix(std::uint32_t(begin + i)) : std::uint32_t(i);
      for (Index i = own.begin; i < own.end; i += own.stride)
        samples[i] = std::uint32_t(selection.sample(shuffle.settle(samples[i]), rollout.samples()));
      if (!wants_sums) return;
      double sum = 0, squares = 0;
      for (Index i = own.begin; i < own.end; i += own.stride) {
        const double advantage = rollout.advantages[samples[i]];
        sum += advantage;
        squares += advantage * advantage;
      }
      sums[2 * (part * batches + batch)] = sum;
      sums[2 * (part * batches + batch) + 1] = squares;
    });
    if (wants_sums) sum_rows(executor, sums, parts, 2 * batches);
  }

 private:
  Index count_ = 0, batch_size_ = 1;
  Scratch<std::uint32_t> order_;
  Scratch<double> sums_;
};

}  // namespace pyacrl
