#include "envs/acrobot.h"
#include "envs/cartpole.h"
#include "envs/mountain_car.h"
#include "envs/pendulum.h"
#include "pyacrl/env_driver.h"

namespace pyacrl {

const std::vector<EnvType>& built_in_envs() {
  static const std::vector<EnvType> types = {env_type<CartPole>(), env_type<Pendulum>(),
                                             env_type<Acrobot>(), env_type<MountainCar>(),
                                             env_type<MountainCarContinuous>()};
  return types;
}

}  // namespace pyacrl
