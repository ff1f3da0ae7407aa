// RLtools' PPO on its own Pendulum. The sizes are macros, since it fixes them when it compiles.
// clang-format off: its headers must come in this order.
#include <rl_tools/operations/cpu_mux.h>
#include <rl_tools/nn/optimizers/adam/instance/operations_generic.h>
#include <rl_tools/nn/operations_cpu_mux.h>
#include <rl_tools/rl/environments/pendulum/operations_generic.h>
#include <rl_tools/rl/algorithms/ppo/loop/core/operations_generic.h>
// clang-format on

namespace {
namespace ppo = rl_tools::rl::algorithms::ppo;
namespace pendulum = rl_tools::rl::environments::pendulum;

using Device = rl_tools::devices::DEVICE_FACTORY<>;
using Index = Device::index_t;
using Types = rl_tools::numeric_types::Policy<float>;
using Env = rl_tools::rl::environments::Pendulum<pendulum::Specification<float, Index>>;

// Its default networks are a ReLU actor and a ReLU critic with two hidden layers.
struct Parameters : ppo::loop::core::DefaultParameters<Types, Index, Env> {
  static constexpr Index ACTOR_HIDDEN_DIM = WORK_WIDTH, CRITIC_HIDDEN_DIM = WORK_WIDTH;
  static constexpr Index N_ENVIRONMENTS = WORK_ENVS, ON_POLICY_RUNNER_STEPS_PER_ENV = WORK_STEPS;
  static constexpr Index BATCH_SIZE = WORK_MINIBATCH, EPISODE_STEP_LIMIT = 200;
  struct PPO_PARAMETERS : ppo::DefaultParameters<Types, Index, BATCH_SIZE> {
    static constexpr Index N_EPOCHS = WORK_EPOCHS;
    static constexpr float ACTION_ENTROPY_COEFFICIENT = 0, INITIAL_ACTION_STD = 1;
  };
};
using Config =
    ppo::loop::core::Config<Types, Index, Device::SPEC::RANDOM::ENGINE<>, Env, Parameters>;

Device device;
Config::State<Config> state;
}  // namespace

extern "C" void start() {
  rl_tools::malloc(device, state);
  rl_tools::init(device, state, 0);
}

extern "C" void train(int rollouts) {
  for (int i = 0; i < rollouts; ++i) rl_tools::step(device, state);
}
