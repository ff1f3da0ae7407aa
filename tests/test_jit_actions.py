"""Compiled envs with a Dict or a Tuple of actions, against Gymnasium's own vector env."""

import gc

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import SyncVectorEnv

import pyacrl


class Echo(gymnasium.Env):
    observation_space = Box(-np.inf, np.inf, (4,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.banned = int(self.np_random.integers(2))
        return np.zeros(4), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.banned = int(self.np_random.integers(2))
        return self.show(action), 0.0, self.np_random.random() < 0.1, False, {}


class Car(Echo):
    action_space = Dict(
        pedal=Box(-1, 1, (2,)),
        levers=Dict(gear=Discrete(3, start=-1), lights=MultiBinary(2)),
        seat=Box(0, 9, (1,), np.int32),
    )

    def show(self, action):
        levers = action["levers"]
        lights = levers["lights"][0] + 2 * levers["lights"][1]
        seat = action["seat"][0]
        return np.array([action["pedal"][1], levers["gear"], lights, seat], np.float64)

    def action_masks(self):
        return {"levers": {"gear": np.arange(3) != self.banned}}

    def flat_mask(self):
        return np.r_[np.arange(3) != self.banned, [True] * 4]


class Crane(Echo):
    action_space = Tuple([Box(16, 30, (1,), np.float64), MultiDiscrete([2, 4], start=[5, 0])])

    def show(self, action):
        reach, (side, hook) = action
        return np.array([reach[0], side, hook, action[1][1]], np.float64)

    def action_masks(self):
        return None, np.arange(6) != self.banned

    def flat_mask(self):
        return np.arange(6) != self.banned


class Switches(Echo):
    action_space = Tuple([Discrete(4), Discrete(2, start=7)])

    def show(self, action):
        return np.array([action[0], action[1], 0, 0], np.float64)

    def action_masks(self):
        return np.arange(6) != self.banned

    flat_mask = action_masks


@pytest.mark.parametrize("env", [Car, Crane, Switches])
def test_each_part_reaches_the_env_as_in_python(env):
    ours, theirs = pyacrl.make_vec(env, 5, vectorization_mode="jit"), SyncVectorEnv([env] * 5)
    assert gc.isenabled()  # compiling pauses it
    ours.reset(seed=3), theirs.reset(seed=3), theirs.action_space.seed(0)
    for _ in range(60):
        actions = theirs.action_space.sample()
        found, wanted = ours.step(actions), theirs.step(actions)
        np.testing.assert_allclose(found[0], wanted[0], rtol=1e-6)
        np.testing.assert_array_equal(found[2], wanted[2])
        goes_on, masks = ~wanted[2], np.array(theirs.call("flat_mask"))
        np.testing.assert_array_equal(ours.action_masks()[goes_on], masks[goes_on])


@pytest.mark.parametrize("env", [Car, Crane, Switches])
def test_training_collects_what_it_does_in_python(env):
    settings = {"num_envs": 4, "n_steps": 20, "seed": 0, "device": "cpu", "log_std_init": 1.0}
    ours, python = (pyacrl.A2C(env, vectorization_mode=x, **settings) for x in ("jit", "sync"))
    found, wanted = ours.learn(160).buffer, python.learn(160).buffer
    np.testing.assert_allclose(found.observations, wanted.observations, rtol=1e-6)
    np.testing.assert_array_equal(found.action_masks, wanted.action_masks)


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        (([[20.0]], [[7, 0]]), r"actions\[1\] is outside"),
        (([[20.0]], [[5.5, 0]]), r"actions\[1\] must hold whole numbers"),
        (([[np.nan]], [[5, 0]]), r"actions\[0\] is not finite"),
        (([[20.0]],), r"actions\[1\] is missing"),
    ],
)
def test_a_bad_part_is_named(actions, message):
    envs = pyacrl.make_vec(Crane, 1, vectorization_mode="jit")
    envs.reset()
    with pytest.raises(ValueError, match=message):
        envs.step(actions)
