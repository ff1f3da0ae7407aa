// Writing to a rollout, checking it and reading minibatches from it.
#include <cmath>

#include "rollout/sampling.h"
#include "runtime/row_piece.h"

namespace pyacrl {

PYACRL_HD void copy_run(void* to, const void* from, Index bytes) {
#ifdef __CUDA_ARCH__
  if ((std::uintptr_t(to) | std::uintptr_t(from) | bytes) % 4 == 0) {
    for (Index i = 0; i < bytes / 4; ++i)
      static_cast<std::uint32_t*>(to)[i] = static_cast<const std::uint32_t*>(from)[i];
  } else {
    for (Index i = 0; i < bytes; ++i) static_cast<char*>(to)[i] = static_cast<const char*>(from)[i];
  }
#else
  std::memmove(to, from, std::size_t(bytes));
#endif
}

void begin_rollout(const Executor& executor, const Rollout& rollout) {
  for_each(executor, 1, 0, [=] PYACRL_KERNEL(Index) {
    *rollout.key = next_rollout_key(*rollout.key);
    *rollout.report = {};
    rollout.report->fault = INFINITY;
  });
}

void copy_bytes(const Executor& executor, void* to, const void* from, Index bytes) {
  constexpr Index kPiece = kOnGrid ? 4 : 1 << 18;
  for_each(executor, ceil_div(bytes, kPiece), kPiece * 0.05, [=] PYACRL_KERNEL(Index i) {
    const Index offset = i * kPiece;
    copy_run(static_cast<char*>(to) + offset, static_cast<const char*>(from) + offset,
             least(kPiece, bytes - offset));
  });
}

void gather(const Executor& executor, const Rollout& rollout, const Selection& selection,
            const Minibatch& batch) {
  const Encoding encoding = rollout.encoding;
  const Index width = batch.encoded ? encoding.features() : encoding.size;
  const Index pieces = ceil_div(width, kRowPiece), items = batch.size * pieces;
  const double cost = kSpan * (15 + 0.2 * double(width));
  for_each(executor, ceil_div(items, kSpan), cost, [=] PYACRL_KERNEL(Index span) {
    const Shuffle shuffle(epoch_key(*rollout.key, batch.epoch), selection.count);
    const Index first = span * kSpan;
    const int count = int(least(kSpan, items - first));
    const auto row_of = [&](int j) { return kOnGrid ? (first + j) / pieces : first + j; };
    Index samples[kSpan];  // found first, so that the scattered reads below overlap
    for (int j = 0; j < count; ++j) {
      const Index position = batch.begin + row_of(j);
      samples[j] = selection.sample(batch.epoch < 0 ? position : shuffle(std::uint32_t(position)),
                                    rollout.samples());
    }
    for (int j = 0; j < count; ++j) {
      const Index row = row_of(j), sample = samples[j], element = size_of(encoding.dtype);
      const Index begin = (first + j - row * pieces) * kRowPiece,
                  end = least(begin + kRowPiece, width);
      if (batch.encoded)
        encoding.encode(rollout.observations, sample, begin, end,
                        static_cast<float*>(batch.observations) + row * width);
      else
        copy_run(static_cast<char*>(batch.observations) + (row * width + begin) * element,
                 static_cast<char*>(rollout.observations_at(sample)) + begin * element,
                 (end - begin) * element);
      if (begin > 0) continue;
      copy_run(static_cast<char*>(batch.actions) + row * rollout.action_bytes(),
               rollout.actions_at(sample), rollout.action_bytes());
      if (batch.action_masks)
        copy_run(batch.action_masks + row * rollout.action_choices, rollout.masks_at(sample),
                 rollout.action_choices);
      batch.log_probs[row] = rollout.log_probs[sample];
      batch.values[row] = rollout.values[sample];
      batch.advantages[row] = rollout.advantages[sample];
      batch.returns[row] = rollout.returns[sample];
    }
  });
}

void shuffle(const Executor& executor, const Rollout& rollout, Index epoch, Index count,
             std::int64_t* order) {
  for_each(executor, count, 30, [=] PYACRL_KERNEL(Index i) {
    order[i] = Shuffle(epoch_key(*rollout.key, epoch), count)(std::uint32_t(i));
  });
}

void sample_step(const Executor& executor, const Rollout& rollout, Index step, const float* outputs,
                 const float* log_stds) {
  const Index width = rollout.policy_outputs();
  for_each(executor, rollout.envs, 15.0 * double(width), [=] PYACRL_KERNEL(Index env) {
    sample_actions<float>(rollout, step * rollout.envs + env, 1, {outputs + env * width, 1},
                          {log_stds ? log_stds + env * rollout.continuous_size() : nullptr, 1});
  });
}

void invalidate_nonfinite(const Executor& executor, const Rollout& rollout,
                          const void* observations, float* values) {
  for_each(executor, rollout.envs, 0.5 * double(rollout.encoding.size),
           [=]
           PYACRL_KERNEL(Index env) { rollout.invalidate_nonfinite(observations, env, values); });
}

// Flags the first of `count` samples from `first` that has an element for which `is_bad` holds.
template <class IsBad>
PYACRL_HD void flag_first(const Rollout& rollout, Index first, Index count, Index width,
                          Fault cause, const IsBad& is_bad) {
  const Index begin = first * width, end = (first + count) * width;
  int any = 0;
  for (Index i = begin; i < end; ++i) any |= is_bad(i);
  if (!any) return;
  for (Index i = begin; i < end; ++i)
    if (is_bad(i)) return flag_fault(&rollout.report->fault, i / width, cause);
}

PYACRL_HD bool is_allowed(const Rollout& rollout, Index sample) {
  for (int k = 0, column = 0; k < rollout.discrete_size; column += rollout.choices_of(k++)) {
    const float choice = rollout.action(sample, k);
    if (!(choice >= 0 && choice < float(rollout.choices_of(k)))) return false;
    if (rollout.action_masks && !rollout.masks_at(sample)[column + int(choice)]) return false;
  }
  return true;
}

PYACRL_HD void audit_samples(const Rollout& rollout, Index first, Index count,
                             bool observations_only) {
  const auto check_floats = [&](const auto* data, Index width, Fault cause) {
    // As float32, since that is what a network will see.
    flag_first(rollout, first, count, width, cause,
               [&](Index i) { return !is_finite(float(data[i])); });
  };
  const auto check_indices = [&](const void* data, Index start, Index choices, Fault cause) {
    flag_first(rollout, first, count, 1, cause, [&](Index i) {
      return static_cast<const std::uint64_t*>(data)[i] - std::uint64_t(start) >=
             std::uint64_t(choices);
    });
  };
  const Encoding& encoding = rollout.encoding;
  if (encoding.classes > 0)
    check_indices(rollout.observations, encoding.start, encoding.classes, Fault::observation);
  else if (encoding.dtype <= DType::f64)
    visit_typed(encoding.dtype, rollout.observations,
                [&](const auto* typed) { check_floats(typed, encoding.size, Fault::observation); });
  if (observations_only) return;

  if (rollout.action_masks || (rollout.discrete_size > 0 && rollout.action_size > 1))
    flag_first(rollout, first, count, 1, Fault::action,
               [&](Index i) { return !is_allowed(rollout, i); });
  else if (rollout.action_choices > 0)
    check_indices(rollout.actions, 0, rollout.action_choices, Fault::action);
  if (rollout.continuous_size())
    check_floats(static_cast<const float*>(rollout.actions), rollout.action_size, Fault::action);
  check_floats(rollout.log_probs, 1, Fault::log_prob);
  check_floats(rollout.values, 1, Fault::value);
  check_floats(rollout.rewards, 1, Fault::reward);
  flag_first(rollout, first, count, 1, Fault::final_value, [&](Index i) {
    return (rollout.truncated[i] != 0) & (rollout.terminated[i] == 0) &
           !is_finite(rollout.final_values[i]);
  });
}

void audit(const Executor& executor, const Rollout& rollout, Index begin, Index end,
           bool observations_only) {
  constexpr Index kRun = kOnGrid ? 1 : 512;
  const Index first = begin * rollout.envs, count = (end - begin) * rollout.envs;
  const double cost = kRun * (0.5 + 0.05 * double(rollout.encoding.size));
  for_each(executor, ceil_div(count, kRun), cost, [=] PYACRL_KERNEL(Index i) {
    audit_samples(rollout, first + i * kRun, least(kRun, count - i * kRun), observations_only);
  });
}

}  // namespace pyacrl
