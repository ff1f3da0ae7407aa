// One epoch's order of samples, or of sequences, with each minibatch's advantage statistics.
#pragma once

#include "learn/loss.h"
#include "rollout/sum_rows.h"

namespace pyacrl {

struct Batch {
  const std::uint32_t* items;  // samples, or for a policy with a memory, sequences
  Index size;
  const BatchSums* sums;
  bool is_counted;  // `sums` has the number of samples, since `size` does not tell it

  PYACRL_HD Index samples() const { return is_counted ? Index(sums->samples) : size; }

  PYACRL_HD BatchScale scale(const Update& update) const {
    const Index count = samples();
    BatchScale scale{1 / float(count), 0, 1, float(update.optimizer.schedule->clip_range),
                     update.loss.ent_coef};
    if (const Steering* steering = update.optimizer.steering)
      scale.ent_coef *= float(steering->entropy_scale);
    if (update.loss.normalize_advantage && count > 1) {
      const double mean = sums->advantages / double(count);
      const double variance =
          (sums->squared_advantages - sums->advantages * mean) / double(count - 1);
      scale.advantage_mean = float(mean);
      scale.advantage_scale = float(1 / (sqrt(at_least(variance, 0)) + 1e-8));
    }
    return scale;
  }
};

class Epoch {
 public:
  Index batches() const { return ceil_div(count_, batch_size_); }
  const BatchSums* sums() const { return sums_.data(); }

  Batch batch(Index i) const {
    const Index begin = i * batch_size_;
    return {order_.data() + begin, least(batch_size_, count_ - begin), sums() + i, is_counted_};
  }

  // The order is that of `gather`: shuffled, unless one minibatch takes all the samples. A
  // minibatch of sequences is as many as its size holds, and at least one.
  void prepare(const Executor& executor, const Rollout& rollout, const Update& update, Index epoch,
               bool must_count) {
    const Index length = rollout.sequences.state_size ? rollout.sequences.length : 0;
    const Selection selection =
        length ? Selection{rollout.sequence_count(), nullptr} : update.selection;
    const Index count = count_ = selection.count, steps = length ? length : 1;
    const Index size = batch_size_ = least(std::max<Index>(update.batch_size / steps, 1), count);
    const Index batches = this->batches();
    const Index parts = least(ceil_div(size * steps, kOnGrid ? 8 : 2048), size);
    std::uint32_t* order = order_.reserve(executor, rollout.samples());
    BatchSums* sums = sums_.reserve(executor, parts * batches);
    is_counted_ = must_count || length;
    const bool wants_sums = update.loss.normalize_advantage || is_counted_;

    const double cost = 3 * double(size * steps / parts);
    for_each(executor, batches * parts, cost, [=] PYACRL_KERNEL(Index item) {
      const Index batch = item / parts, part = item % parts, begin = batch * size;
      const Part own(least(size, count - begin), part, parts);
      const Shuffle shuffle(epoch_key(*rollout.key, epoch), count);
      std::uint32_t* items = order + begin;
      // Mixing first, alone, lets a CPU do it in vector lanes.
      for (Index i = own.begin; i < own.end; i += own.stride)
        items[i] = batches > 1 ? shuffle.mix(std::uint32_t(begin + i)) : std::uint32_t(i);
      for (Index i = own.begin; i < own.end; i += own.stride)
        items[i] = std::uint32_t(selection.sample(shuffle.settle(items[i]), rollout.samples()));
      if (!wants_sums) return;
      BatchSums total{};
      const auto add = [&](Index sample) {
        const double advantage = rollout.advantages[sample];
        total.samples += 1;
        total.advantages += advantage;
        total.squared_advantages += advantage * advantage;
      };
      for (Index i = own.begin; i < own.end; i += own.stride) {
        if (!length) add(items[i]);
        for (Index t = 0; t < length; ++t)
          if (const Index sample = rollout.sample_in(items[i], t); rollout.is_experience(sample))
            add(sample);
      }
      sums[part * batches + batch] = total;
    });
    if (wants_sums) sum_rows(executor, &sums->samples, parts, BatchSums::kCount * batches);
  }

 private:
  Index count_ = 0, batch_size_ = 1;
  bool is_counted_ = false;
  Scratch<std::uint32_t> order_;
  Scratch<BatchSums> sums_;
};

}  // namespace pyacrl
