// One rollout's arrays, borrowed from Python, and the operations on them.
#pragma once

#include "net/encoding.h"

namespace pyacrl {

// Totals that an iteration leaves for the host to read in one copy.
// clang-format off
#define PYACRL_REPORT(X)                                                                         \
  X(fault) X(episodes) X(episode_return) X(episode_length) X(samples) X(returns)                 \
  X(squared_returns) X(advantages) X(squared_advantages) X(policy_loss) X(value_loss) X(entropy) \
  X(approx_kl) X(clip_fraction) X(minibatches) X(grad_norm) X(updates) X(stopped)
// clang-format on

struct Report {
#define PYACRL_REPORT_MEMBER(name) double name;
  PYACRL_REPORT(PYACRL_REPORT_MEMBER)
};

// What each env carries from one rollout to the next.
struct Carry {
  double episode_return, episode_length, discounted_return;
};

// The masks of tabular envs, looked up from their states when actions are drawn.
struct MaskTable {
  const std::uint8_t* masks;  // [states, action choices], or null
  const double* env_states;   // [envs]
  Index states;
};

// For a policy with a memory, each env's rollout is cut into sequences, of which the last may be
// short. Sequence i belongs to env i % envs.
struct Sequences {
  int state_size;  // 0 without a memory
  Index length;
  float* states;                 // [sequences, state size], before the first step of each
  std::uint8_t* episode_starts;  // [samples]
  float* carried_states;         // [envs, state size]
  std::uint8_t* is_mid_episode;  // [envs]
};

struct Rollout {
  Index steps, envs;
  Encoding encoding;
  int action_choices;                     // of all components together; 0 for continuous actions
  int action_size;                        // components
  int discrete_size;                      // the discrete ones among them, which come first
  const std::int32_t* component_choices;  // null if there is one discrete component
  std::uint8_t* action_masks;             // [samples, action choices], or null
  MaskTable mask_table;

  void* observations;
  void* actions;  // int64 if all components are discrete, else float32
  float *log_probs, *values, *rewards, *final_values, *advantages, *returns, *last_values;
  std::uint8_t *terminated, *truncated, *valid;
  // Where rewards or endings are changed for training: the env's own, by which episodes are
  // counted. Null otherwise.
  const float* scores;
  const std::uint8_t* game_ends;
  Carry* carries;
  Sequences sequences;

  Report* report;
  std::uint64_t* key;  // of this rollout's action noise and shuffles

  PYACRL_HD Index samples() const { return steps * envs; }
  PYACRL_HD Index sequence_count() const { return ceil_div(steps, sequences.length) * envs; }
  // Past the end of a short sequence, this is no sample.
  PYACRL_HD Index sample_in(Index sequence, Index step) const {
    return (sequence / envs * sequences.length + step) * envs + sequence % envs;
  }
  PYACRL_HD bool is_experience(Index sample) const { return sample < samples() && valid[sample]; }
  PYACRL_HD int continuous_size() const { return action_size - discrete_size; }
  PYACRL_HD DType action_dtype() const { return continuous_size() ? DType::f32 : DType::i64; }
  PYACRL_HD Index action_bytes() const { return (continuous_size() ? 4 : 8) * Index(action_size); }
  // Choices are few enough to be exact in float32.
  PYACRL_HD float action(Index sample, int component) const {
    const Index at = sample * action_size + component;
    return continuous_size() ? static_cast<const float*>(actions)[at]
                             : float(static_cast<const std::int64_t*>(actions)[at]);
  }
  PYACRL_HD int choices_of(int component) const {
    return component_choices ? component_choices[component] : action_choices;
  }
  PYACRL_HD std::uint8_t* masks_at(Index sample) const {
    return action_masks + sample * action_choices;
  }
  // Logits, then means.
  PYACRL_HD int policy_outputs() const { return action_choices + continuous_size(); }
  PYACRL_HD void* observations_at(Index sample) const {
    return static_cast<char*>(observations) + sample * encoding.bytes();
  }
  PYACRL_HD void* actions_at(Index sample) const {
    return static_cast<char*>(actions) + sample * action_bytes();
  }
  // For a final or last observation, which is never stored or audited. tanh would make a finite
  // value of an infinite one, so the value is made NaN for the audit to find.
  PYACRL_HD void invalidate_nonfinite(const void* unstored, Index env, float* their_values) const {
    if (encoding.dtype > DType::f64) return;
    visit_typed(encoding.dtype, unstored, [&](const auto* typed) {
      bool finite = true;
      for (Index k = 0; k < encoding.size; ++k)
        finite &= is_finite(float(typed[env * encoding.size + k]));
      if (!finite) their_values[env] = __builtin_nanf("");
    });
  }
};

// The samples that training may draw from: the first `count`, or those that `rows` lists.
struct Selection {
  Index count;
  const std::int64_t* rows;

  PYACRL_HD Index sample(Index position, Index samples) const {
    if (!rows) return position;
    return std::uint64_t(rows[position]) < std::uint64_t(samples) ? rows[position] : 0;
  }
};

struct Minibatch {
  Index epoch;  // negative: in stored order
  Index begin, size;
  bool encoded;  // observations as features, not as stored
  void *observations, *actions;
  float *log_probs, *values, *advantages, *returns;
  std::uint8_t* action_masks;  // null if the rollout has none
};

// Starts the next rollout: a new key and an empty report.
void begin_rollout(const Executor&, const Rollout&);
void copy_bytes(const Executor&, void* to, const void* from, Index bytes);
void gather(const Executor&, const Rollout&, const Selection&, const Minibatch&);
// This rollout's order of `count` things in that epoch.
void shuffle(const Executor&, const Rollout&, Index epoch, Index count, std::int64_t* order);
// Draws row `step` of actions and log_probs from [envs, policy outputs] and any
// [envs, continuous size] log_stds.
void sample_step(const Executor&, const Rollout&, Index step, const float* outputs,
                 const float* log_stds);
void invalidate_nonfinite(const Executor&, const Rollout&, const void* observations, float* values);
// Flags the first NaN, infinity or out-of-range index in steps [begin, end).
void audit(const Executor&, const Rollout&, Index begin, Index end, bool observations_only);

}  // namespace pyacrl
