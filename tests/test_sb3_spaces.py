"""Dicts, several actions, masks, workers and compiled envs under pyacrl.sb3, against stock code."""

import gc
import multiprocessing
import os

import gymnasium
import numpy as np
import pytest
import sb3_contrib
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from gymnasium.utils.env_checker import data_equivalence
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_runs import assert_same_runs, assert_same_weights, build, one_torch_thread, run_both  # noqa: F401
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecNormalize
from test_jit import inventory

import pyacrl.sb3
from pyacrl.sb3 import VecEnv
from pyacrl.spaces import action_layout

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
MIXED = Dict(
    [
        ("z", Box(-1, 1, (2, 2), np.float64)),
        ("a", Discrete(3)),
        ("counts", Box(0, 9, (2,), np.int32)),
        ("m", MultiDiscrete([2, 3])),
        ("bits", MultiBinary(2)),
    ]
)
ACTIONS = [Discrete(3), MultiDiscrete([3, 2, 4]), MultiBinary(3)]


class Any(gymnasium.Env):
    """Some of its masks allow nothing."""

    def __init__(self, observed=MIXED, acted=ACTIONS[1]):
        self.observation_space, self.action_space, self.level = observed, acted, 1

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.mask = self.np_random.random(action_layout(self.action_space).choices) < 0.6
        return self.observation_space.sample()

    def action_masks(self):
        return self.mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {"options": options}

    def step(self, action):
        self.steps += 1
        reward, ends = self.level * float(np.sum(action)), self.np_random.random() < 0.1
        return self.observe(), reward, ends, self.steps == 7, {"is_success": ends}

    def fail(self, how):
        return os._exit(3) if how == "die" else 1 / 0


def made(observed, acted):
    return lambda: make_vec_env(Any, 2, 0, env_kwargs={"observed": observed, "acted": acted})


@pytest.mark.parametrize("algorithm", ["PPO", "A2C", "MaskablePPO"])
@pytest.mark.parametrize(
    ("observed", "acted"), [*zip([MIXED["m"], MIXED, MIXED], ACTIONS, strict=True)]
)
def test_a_run_is_the_stock_run_given_its_actions(algorithm, observed, acted):
    ours, _ = run_both(algorithm, made(observed, acted), ent_coef=0.1)
    assert list(ours.fallbacks) == ["env"]


def test_bits_with_decay_and_a_kl_limit_go_on_after_a_change():
    def drive(model):
        model.learn(48)
        model.policy.action_net.bias.data += 1
        model.learn(96, lambda *_: True)

    optimizer = {"optimizer_class": torch.optim.AdamW, "optimizer_kwargs": {"eps": 1e-4}}
    settings = {"policy_kwargs": optimizer, "target_kl": 1e-4, "learning_rate": 3e-3, "n_epochs": 4}
    ours, stock = run_both("PPO", made(MIXED, MultiBinary(3)), drive, **settings)
    assert list(ours.fallbacks) == ["env"] and stock._n_updates < 12


def test_a_normalised_dict():
    def make():
        return VecNormalize(made(MIXED, Box(-1, 1, (2,)))(), norm_obs_keys=["z"])

    assert list(run_both("PPO", make)[0].fallbacks) == ["env"]


def test_masks_are_obeyed_unless_they_are_turned_off(tmp_path):
    def forbidden(use_masking):
        model, tape = build(pyacrl.sb3, "MaskablePPO", made(MIXED, Discrete(3))())
        seen = []

        def look(variables, _):
            masks, actions = variables["action_masks"], variables["actions"]
            seen.append(masks is None or (masks[[0, 1], actions] | ~masks.any(1)).all())
            return True

        model.learn(96, look, use_masking=use_masking).save(tmp_path / "model")
        assert len(seen) == 48 and all(seen)
        assert_same_weights(model, sb3_contrib.MaskablePPO.load(tmp_path / "model", device="cpu"))
        return (tape.rollouts[0]["action_masks"] == 0).any()

    assert forbidden(True) and not forbidden(False)
    with pytest.raises(ValueError, match="does not support action masking"):
        build(pyacrl.sb3, "MaskablePPO", "CartPole-v1")[0].learn(24)


def test_a_native_table_with_masks_and_an_evaluation():
    def drive(model):
        evaluation = MaskableEvalCallback(make(), n_eval_episodes=1, eval_freq=60, verbose=0)
        model.learn(144, evaluation)

    def make():
        return VecEnv("Taxi-v4", 2, 0, max_episode_steps=9)

    assert run_both("MaskablePPO", make, drive)[0].fallbacks == {}


def test_a_subclass_that_only_builds_itself_otherwise_is_native():
    class Narrow(ActorCriticPolicy):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, net_arch=[5], **kwargs)

    assert pyacrl.sb3.A2C(Narrow, "CartPole-v1", device="cpu").learn(10).fallbacks == {}


@pytest.mark.parametrize("algorithm", ["PPO", "MaskablePPO"])
@pytest.mark.parametrize("callback", [None, lambda *_: True])
def test_a_compiled_env_gives_the_run_of_python_s(algorithm, callback):
    tapes = []
    for envs in (
        VecEnv(inventory.Inventory, 2, 0, vectorization_mode="jit"),
        make_vec_env(inventory.Inventory, 2, 0),
    ):
        model, tape = build(pyacrl.sb3, algorithm, envs, n_steps=36)
        tapes.append(tape)
        model.learn(216, callback)
    assert_same_runs(*tapes)
    assert tapes[0].model.fallbacks == {} and "rollout/success_rate" in tapes[0].logs[1][1]


@pytest.mark.parametrize("form", ["function", "list"])
def test_workers_answer_as_a_dummy_vec_env(form):
    theirs = make_vec_env(Any, 5, 0)
    ours = (
        VecEnv(Any, 5, 0, threads=2)
        if form == "function"
        else make_vec_env(Any, 5, 0, vec_env_cls=VecEnv)
    )
    found = []
    for envs in (ours, theirs):
        envs.set_options([{"i": i} for i in range(5)])
        log = [envs.reset(), list(envs.reset_infos), envs.env_is_wrapped(Monitor, [4])]
        envs.env_method("set_wrapper_attr", "level", 3, indices=[3, 0])
        log += envs.get_attr("level", [3, 2, -1, 0]), envs.has_attr("x"), envs.has_attr("fail")
        for _ in range(9):
            log += envs.step(np.ones((5, 3), int)), envs.env_method("action_masks")
            for info in log[-2][-1]:
                info.get("episode", {}).pop("t", None)
            log[-2] = dict(log[-2][0]), *log[-2][1:]
        found.append([dict(log[0]), *log[1:]])
    assert data_equivalence(*found, exact=True)
    ours.close()


def test_functions_go_to_workers_and_come_back():
    envs = VecEnv([Any, Any], threads=2)
    envs.set_attr("level", lambda: 7, 1)
    assert envs.get_attr("level")[1]() == 7
    envs.close()


def test_a_worker_s_error_is_raised_and_its_death_leaves_nothing_behind():
    gc.collect()
    before, envs = len(multiprocessing.active_children()), VecEnv(Any, 3, threads=2)
    with pytest.raises(ZeroDivisionError):
        envs.env_method("fail", "raise", indices=2)
    assert build(pyacrl.sb3, "MaskablePPO", envs)[0].learn(72).num_timesteps == 72
    with pytest.raises(RuntimeError, match="envs 1 to 2 died: exit code 3"):
        envs.env_method("fail", "die", indices=2)
    with pytest.raises(TypeError, match="unexpected keyword argument 'typo'"):
        VecEnv(Any, 2, typo=1)
    assert len(multiprocessing.active_children()) == before
