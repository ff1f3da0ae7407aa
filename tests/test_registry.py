"""What stands in for `gymnasium.make` follows Gymnasium's registry and classes as they are now."""

import copy
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.classic_control import AcrobotEnv, CartPoleEnv, PendulumEnv, acrobot
from gymnasium.envs.registration import EnvSpec, WrapperSpec
from gymnasium.envs.toy_text import frozen_lake
from gymnasium.wrappers import TimeLimit

import pyacrl
import pyacrl.sb3
from pyacrl.cleanrl import make_envs
from pyacrl.envs import NativeVectorEnv, native_envs
from pyacrl.envs.native.single import NativeEnv
from pyacrl.envs.native.stock import native_settings

HALVED = WrapperSpec("ClipReward", "gymnasium.wrappers:ClipReward", {"max_reward": 0.5})


class Lazy(CartPoleEnv):
    def step(self, action):
        return super().step(0)


@pytest.fixture
def register(monkeypatch):
    def register(env_id, **changes):
        spec = copy.deepcopy(gymnasium.registry.get(env_id) or EnvSpec(env_id))
        vars(spec).update(changes)
        monkeypatch.setitem(gymnasium.registry, env_id, spec)

    return register


def actions_of(space):
    space.seed(0)
    return [space.sample() for _ in range(30)]


def from_gymnasium(env_id):
    env, seen = gymnasium.make(env_id), []
    env.reset(seed=0)
    for action in actions_of(env.action_space):
        observation, reward, terminated, truncated, _ = env.step(action)
        observation = env.reset()[0] if terminated or truncated else observation
        seen.append(np.hstack([observation, reward, terminated or truncated]))
    return seen


def from_batch(envs):
    envs.reset(seed=0)
    steps = [envs.step(np.array([action])) for action in actions_of(envs.single_action_space)]
    return [np.hstack([step[0][0], step[1], step[2] | step[3]]) for step in steps]


def from_vec_env(env):
    env.reset()
    steps = [env.step(np.array([action])) for action in actions_of(env.action_space)]
    return [np.hstack([step[0][0], step[1], step[2]]) for step in steps]


@pytest.mark.parametrize("prefix", ["", "pyacrl/", "pyacrl:pyacrl/"])
def test_nothing_is_changed_to_begin_with(prefix):
    assert all(native_settings(prefix + env_id) == {} for env_id in native_envs())
    assert native_settings(prefix + "Blackjack-v1") is None


@pytest.mark.parametrize(
    ("env_id", "changes", "settings"),
    [
        ("MountainCar-v0", {"max_episode_steps": 7}, {"max_episode_steps": 7}),
        ("MountainCar-v0", {"max_episode_steps": None}, {"max_episode_steps": -1}),
        ("Pendulum-v1", {"kwargs": {"g": 2.0}}, {"g": 2.0}),
        ("Pendulum-v1", {"entry_point": PendulumEnv, "reward_threshold": 1}, {}),
        ("FrozenLake8x8-v1", {"kwargs": {}}, {"map_name": "4x4"}),
        ("FrozenLake-v1", {"kwargs": {"desc": ["SF", "HG"]}}, {"desc": ["SF", "HG"]}),
        ("pyacrl/Pendulum-v1", {"kwargs": {"env_id": "Pendulum-v1", "g": 2.0}}, {"g": 2.0}),
        ("pyacrl/DeathOvers-v0", {"max_episode_steps": 3}, {"max_episode_steps": 3}),
    ],
)
def test_a_changed_spec_that_a_native_env_can_follow(env_id, changes, settings, register):
    register(env_id, **changes)
    assert native_settings(env_id) == settings
    wanted, envs = from_gymnasium(env_id), make_envs(env_id)
    assert isinstance(envs.unwrapped, NativeVectorEnv)
    np.testing.assert_allclose(from_batch(envs), wanted, atol=1e-5)
    np.testing.assert_allclose(from_vec_env(pyacrl.sb3.VecEnv(env_id, 1, 0)), wanted, atol=1e-5)


def require_gymnasiums_own(env_id):
    assert native_settings(env_id) is None
    np.testing.assert_allclose(from_batch(make_envs(env_id)), from_gymnasium(env_id))
    with pytest.raises(ValueError, match="make_vec_env"):
        pyacrl.sb3.VecEnv(env_id)


@pytest.mark.parametrize(
    ("env_id", "changes"),
    [
        ("CartPole-v1", {"entry_point": Lazy}),
        ("CartPole-v1", {"entry_point": "gymnasium.envs.classic_control:AcrobotEnv"}),
        ("CartPole-v1", {"additional_wrappers": (HALVED,)}),
        ("Taxi-v4", {"kwargs": {"fickle_passenger": True}}),
        ("DeathOvers-v0", {"entry_point": Lazy}),
        ("pyacrl/CartPole-v1", {"entry_point": Lazy, "kwargs": {}}),
        ("pyacrl/CartPole-v1", {"kwargs": {"env_id": "Acrobot-v1"}}),
    ],
)
def test_a_changed_spec_that_none_can(env_id, changes, register):
    register(env_id, **changes)
    require_gymnasiums_own(env_id)


@pytest.mark.parametrize(
    ("env_id", "patch"),
    [
        ("Acrobot-v1", (AcrobotEnv, "dt", 0.1)),
        ("Acrobot-v1", (acrobot, "bound", lambda *_: 0.0)),
        ("Pendulum-v1", (PendulumEnv.__init__, "__defaults__", (None, 2.0))),
        ("CartPole-v1", (CartPoleEnv, "__init__", lambda s, init=CartPoleEnv.__init__: init(s, 1))),
        ("FrozenLake-v1", (frozen_lake, "MAPS", {"4x4": ["SF", "HG"]})),
        ("CartPole-v1", (TimeLimit, "step", lambda self, action: self.env.step(0))),
        ("pyacrl/CartPole-v1", (NativeEnv, "step", lambda s, _, step=NativeEnv.step: step(s, 0))),
    ],
)
def test_patched_code(env_id, patch, monkeypatch):
    assert native_settings(env_id) == {}
    monkeypatch.setattr(*patch)
    require_gymnasiums_own(env_id)


def test_the_callers_keywords_come_before_the_specs(register):
    register("Pendulum-v1", max_episode_steps=7, kwargs={"g": 2.0})
    for envs in (
        make_envs("Pendulum-v1", g=3.0).unwrapped,
        pyacrl.sb3.VecEnv("Pendulum-v1", env_kwargs={"g": 3.0}).vector_env,
    ):
        assert (envs.max_episode_steps, envs.get_attr("g")) == (7, (3.0,))


def test_a_batch_from_gymnasium_has_no_limit_if_its_spec_has_none(register):
    register("pyacrl/CartPole-v1", max_episode_steps=None)
    assert gymnasium.make_vec("pyacrl/CartPole-v1").max_episode_steps == -1


def test_envs_made_before_a_change_keep_their_dynamics_under_sb3(register):
    def trained(is_changed):
        model = pyacrl.sb3.A2C("MlpPolicy", "Pendulum-v1", seed=0, device="cpu")
        if is_changed:
            register("Pendulum-v1", kwargs={"g": 2.0})
        assert model.learn(20).fallbacks == {}
        return model.env.get_attr("state")

    np.testing.assert_array_equal(trained(False), trained(True))


def test_a_native_env_is_the_same_whatever_its_id_now_names(register):
    wanted = from_gymnasium("FrozenLake-v1")
    register("FrozenLake-v1", entry_point=Lazy, kwargs={})
    envs = pyacrl.make_vec("FrozenLake-v1", autoreset_mode="SameStep", is_slippery=True)
    np.testing.assert_array_equal(from_batch(envs), wanted)


def test_changes_made_before_the_import():
    script = """
import gymnasium
from gymnasium.envs.classic_control import AcrobotEnv
gymnasium.spec("FrozenLake-v1").max_episode_steps = 7
gymnasium.spec("FrozenLake-v1").kwargs["is_slippery"] = False
gymnasium.spec("Taxi-v4").entry_point = lambda: AcrobotEnv()
AcrobotEnv.dt = 0.1
from pyacrl.envs.native.stock import native_settings
assert native_settings("FrozenLake-v1") == {"max_episode_steps": 7, "is_slippery": False}
assert native_settings("Taxi-v4") is None and native_settings("Acrobot-v1") is None
assert gymnasium.make("pyacrl/FrozenLake-v1").spec.max_episode_steps == 100
assert gymnasium.make("pyacrl/Taxi-v4").observation_space.n == 500
"""
    subprocess.run([sys.executable, "-c", script], check=True)
