// Puts an env behind the plain C interface, as a library for pyacrl/envs/native/library.py.
#pragma once

#include <mutex>
#include <new>

#include "pyacrl/env_abi.h"
#include "pyacrl/host/env.h"
#include "pyacrl/host/json.h"

namespace pyacrl::host {

// Changes with what crosses: the exported functions, the JSON, the codes and the C interface.
inline constexpr int kLibraryVersion = 1;

struct Keyword {
  const char* name;
  std::int64_t axes;
  const std::int64_t* shape;
  const double* values;
};

// The text of each exception, under the address that it concerns, until Python takes it.
class Errors {
 public:
  enum Code : std::int32_t { kNone, kOther, kInvalid, kOutOfRange };

  template <class Work>
  static Code guard(const void* address, const Work& work) noexcept {
    try {
      work();
      return kNone;
    } catch (const std::invalid_argument& error) {
      return keep(address, error.what(), kInvalid);
    } catch (const std::out_of_range& error) {
      return keep(address, error.what(), kOutOfRange);
    } catch (const std::exception& error) {
      return keep(address, error.what(), kOther);
    } catch (...) {
      return keep(address, "the env threw something that is no std::exception", kOther);
    }
  }

  // It lasts until this thread's next call.
  static const char* take(const void* address) {
    thread_local std::string text;
    const std::lock_guard lock(mutex_);
    text = std::move(texts_[address]);
    texts_.erase(address);
    return text.c_str();
  }

 private:
  static Code keep(const void* address, const char* text, Code code) {
    const std::lock_guard lock(mutex_);
    texts_[address] = text;
    return code;
  }

  static inline std::mutex mutex_;
  static inline std::map<const void*, std::string> texts_;
};

// An env with its keywords. `constants` points to a pointer to one, so that it can be replaced.
template <class Env>
class Instance {
 public:
  using State = typename Env::State;
  struct Slot {
    Random random;
    State state;
  };
  static_assert(
      std::is_trivially_copyable_v<State>,
      "State is saved as bytes: use arrays of a fixed size, not std::vector or std::string");
  static_assert(alignof(Slot) <= 64);

  static std::int32_t create(const Keyword* given, std::int64_t count, Instance** made) {
    return Errors::guard(made, [&] {
      std::map<std::string, Table> tables;
      for (const Keyword& each : std::span(given, count)) {
        const Space extent{Space::Kind::box, {each.shape, each.shape + each.axes}};
        tables.emplace(each.name, Table(extent.shape, {each.values, each.values + extent.size()}));
      }
      *made = new Instance(Keywords(std::move(tables)));
    });
  }

  const char* describe() const { return json_.c_str(); }

  // `edges` holds the first column of each part, and then the row's width.
  void lay_out(int element_bytes, const std::int64_t* edges) {
    layout_.element_bytes = element_bytes;
    for (RowLayout::Part& part : layout_.parts) part.begin = edges[0], part.end = *++edges;
  }

  static std::int32_t reset(const void* constants, PyacrlEnvCall* call) {
    return run(constants, *call, [](const Env& env, Slot& slot) {
      env.reset(*new (&slot.state) State(), slot.random);
    });
  }

  static std::int32_t step(const void* constants, PyacrlEnvCall* call) {
    const Index size = of(constants).action_size_;
    return run(constants, *call, [&](const Env& env, Slot& slot) {
      const std::span action(static_cast<const Action*>(call->action), size);
      const Outcome outcome = env.step(slot.state, action, slot.random);
      call->reward = outcome.reward;
      call->terminated = outcome.terminated;
      call->truncated = outcome.truncated;
    });
  }

 private:
  static constexpr bool kHasMasks = requires { &Env::mask; };
  static constexpr bool kIsContinuous = requires(Env env, State state, Random random) {
    env.step(state, std::span<const float>(), random);
  };
  using Action = std::conditional_t<kIsContinuous, float, std::int64_t>;

  static const Instance& of(const void* constants) {
    return **static_cast<const Instance* const*>(constants);
  }

  static Env make(Keywords& keywords) {
    if constexpr (std::is_constructible_v<Env, Keywords&>)
      return Env(keywords);
    else
      return Env();
  }

  explicit Instance(Keywords keywords) : env_(make(keywords)), description_(env_.describe()) {
    const auto require = [&](bool condition, const char* need) {
      if (!condition)
        throw std::invalid_argument(description_.id + "'s describe() must give " + need);
    };
    const Space &observed = description_.observation_space, &acted = description_.action_space;
    require(kIsContinuous ? acted.kind == Space::Kind::box : !acted.choices.empty(),
            kIsContinuous ? "a box as its action space, as step() takes floats"
                          : "a discrete or multi_discrete action space, as step() takes integers");
    require(description_.max_episode_steps >= 0, "a max_episode_steps of 0 or more");
    const bool is_dict = observed.kind == Space::Kind::dict;
    for (const Space& part : is_dict ? std::span(observed.entries) : std::span(&observed, 1)) {
      require(part.kind != Space::Kind::dict, "no dict within a dict");
      require(part.size() > 0, "no observation without values");
      layout_.parts.push_back({&part, part.size(), 0, 0});
    }
    require(layout_.parts.size() <= RowLayout::kMostParts, "a dict of at most 64 entries");
    action_size_ = acted.size();
    for (const std::int64_t choices : acted.choices) action_choices_ += choices;
    json_ = json(description_, keywords, kHasMasks, sizeof(Slot));
  }

  template <class Move>
  static std::int32_t run(const void* constants, PyacrlEnvCall& call, const Move& move) {
    return Errors::guard(call.state, [&] {
      const Instance& self = of(constants);
      Slot& slot = *static_cast<Slot*>(call.state);
      move(self.env_, slot);
      self.show(slot.state, call);
    });
  }

  void show(const State& state, PyacrlEnvCall& call) const {
    Observation observation(layout_, call.observation);
    env_.observe(state, observation);
    observation.require_whole();
    if constexpr (kHasMasks) {
      const std::span allowed(reinterpret_cast<bool*>(call.action_mask), action_choices_);
      std::ranges::fill(allowed, true);
      env_.mask(state, allowed);
    }
    if constexpr (requires { &Env::report; }) {
      Info info(description_, call.info);
      env_.report(state, info);
    }
  }

  const Env env_;
  const Description description_;
  RowLayout layout_{};
  Index action_size_ = 0, action_choices_ = 0;
  std::string json_;
};

}  // namespace pyacrl::host

#define PYACRL_EXPORTED extern "C" __attribute__((visibility("default")))

// clang-format off
#define PYACRL_EXPORT_HOST_ENV(Env)                                                                \
  using PyacrlInstance = pyacrl::host::Instance<Env>;                                              \
  PYACRL_EXPORTED int pyacrl_version() { return pyacrl::host::kLibraryVersion; }                   \
  PYACRL_EXPORTED int32_t pyacrl_create(const pyacrl::host::Keyword* given, int64_t count,         \
                                        PyacrlInstance** made) {                                   \
    return PyacrlInstance::create(given, count, made);                                             \
  }                                                                                                \
  PYACRL_EXPORTED void pyacrl_destroy(PyacrlInstance* env) { delete env; }                         \
  PYACRL_EXPORTED const char* pyacrl_describe(PyacrlInstance* env) { return env->describe(); }     \
  PYACRL_EXPORTED void pyacrl_lay_out(PyacrlInstance* env, int bytes, const int64_t* edges) {      \
    env->lay_out(bytes, edges);                                                                    \
  }                                                                                                \
  PYACRL_EXPORTED void pyacrl_seed(PyacrlInstance::Slot* slot, uint64_t low, uint64_t high) {      \
    slot->random.seed(low, high);                                                                  \
  }                                                                                                \
  PYACRL_EXPORTED int32_t pyacrl_reset(const void* constants, PyacrlEnvCall* call) {               \
    return PyacrlInstance::reset(constants, call);                                                 \
  }                                                                                                \
  PYACRL_EXPORTED int32_t pyacrl_step(const void* constants, PyacrlEnvCall* call) {                \
    return PyacrlInstance::step(constants, call);                                                  \
  }                                                                                                \
  PYACRL_EXPORTED const char* pyacrl_error(const void* address) {                                  \
    return pyacrl::host::Errors::take(address);                                                    \
  }
// clang-format on
