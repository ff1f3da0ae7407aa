#include "envs/built_in.h"

#include "envs/acrobot.h"
#include "envs/cartpole.h"
#include "envs/mountain_car.h"
#include "envs/pendulum.h"
#include "envs/tabular.h"
#include "pyacrl/env_driver.h"

namespace pyacrl {

const std::vector<EnvType>& built_in_envs() {
  static const std::vector<EnvType> types = {env_type<CartPole>(), env_type<Pendulum>(),
                                             env_type<Acrobot>(), env_type<MountainCar>(),
                                             env_type<MountainCarContinuous>()};
  return types;
}

EnvType tabular_env_type(const Table& table) {
  const bool has_features = table.features != nullptr;
  return driven(Tabular{table}, {{},
                                 Tabular::kStateSize,
                                 table.actions,
                                 Tabular::kActionSize,
                                 has_features ? table.feature_size : 1,
                                 has_features ? 0 : table.states,
                                 false,
                                 nullptr});
}

}  // namespace pyacrl
