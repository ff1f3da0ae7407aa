"""Records runs of Gymnasium's SyncVectorEnv, and holds native envs to them."""

import copy
from dataclasses import dataclass

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

import pyacrl
from pyacrl.arrays import to_numpy

MODES = [mode.value for mode in AutoresetMode]


def reference(env_id, count, autoreset_mode="NextStep", **keywords):
    return gymnasium.make_vec(
        env_id,
        count,
        "sync",
        {"autoreset_mode": AutoresetMode(autoreset_mode)},
        disable_env_checker=True,
        **keywords,
    )


def random_actions(envs, observations, random):
    space = envs.single_action_space
    if isinstance(space, gymnasium.spaces.Discrete):
        return random.integers(space.n, size=envs.num_envs)
    beyond_the_bounds = random.uniform(2 * space.low, 2 * space.high, envs.action_space.shape)
    return beyond_the_bounds.astype(np.float32)


@dataclass
class Recording:
    env_id: str
    count: int
    settings: dict
    calls: list  # of (method, keyword arguments, result)

    def total(self, field):
        """The sum of one of the five results of `step`."""
        return sum(result[field].sum() for method, _, result in self.calls if method == "step")

    def replay(self, device="cpu", atol=2e-6, env_id=None, **more):
        envs = pyacrl.make_vec(
            env_id or self.env_id, self.count, device=device, **self.settings, **more
        )
        for i, (method, arguments, expected) in enumerate(self.calls):
            *arrays, info = getattr(envs, method)(**arguments)
            for found, wanted in zip(arrays, expected[:-1], strict=True):
                assert_same(found, wanted, atol, f"call {i}, {method}")
            assert_same_info(info, expected[-1], atol, device != "cpu")


def record(env_id, count, steps, policy=random_actions, seed=0, options=None, **settings):
    envs, random, calls = reference(env_id, count, **settings), np.random.default_rng(0), []

    def call(method, **arguments):
        result = getattr(envs, method)(**copy.deepcopy(arguments))
        calls.append((method, arguments, result))
        return result

    observations = call("reset", seed=seed, options=options)[0]
    for t in range(steps):
        actions = policy(envs, observations, random)
        observations, _, terminated, truncated, _ = call("step", actions=actions)
        ended = terminated | truncated
        if settings.get("autoreset_mode") == "Disabled" and ended.any():
            observations = call("reset", options={"reset_mask": ended})[0]
        if t == 3:  # some envs start again from a new seed
            some = {"reset_mask": np.arange(count) % 3 == 0, **(options or {})}
            observations = call("reset", seed=1000, options=some)[0]
    call("reset")  # the streams go on
    return Recording(env_id, count, settings, calls)


def assert_same(found, wanted, atol, where=""):
    if isinstance(found, np.ndarray):
        assert found.dtype == wanted.dtype, where
    found = to_numpy(found)
    assert found.shape == wanted.shape, where
    if not np.array_equal(found, wanted):
        assert wanted.dtype.kind == "f", f"{where}: {found} is not {wanted}"
        error = np.abs(found - wanted) / (1 + np.abs(wanted))
        assert error.max() <= atol, f"{where}: off by {error.max()}"


def assert_same_info(found, wanted, atol, is_dense):
    """On a GPU every key is always there, and only its mask says where it counts."""
    if not is_dense:
        assert found.keys() == wanted.keys()
    for key in (key for key in found if not key.startswith("_")):
        mask = to_numpy(found[f"_{key}"])
        if key not in wanted:
            assert not mask.any()
            continue
        assert_same(mask, wanted[f"_{key}"], 0, key)
        if key == "final_info":
            assert_same_info(found[key], wanted[key], atol, is_dense)
        elif key == "final_obs":
            for i in np.flatnonzero(mask):
                assert_same(found[key][i], np.asarray(wanted[key][i]), atol, key)
            assert is_dense or all(each is None for each in found[key][~mask])
        else:
            values = to_numpy(found[key])
            if key == "prob":  # Gymnasium's is cut to a whole number if env 0 has just reset
                values = values.astype(wanted[key].dtype)
            assert_same(values[mask], wanted[key][mask], atol, key)
