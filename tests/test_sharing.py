"""An id takes workers unasked only where that leaves its run as it is."""

import itertools
import multiprocessing
import time

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from oracle import flat_weights

import pyacrl
from pyacrl import machine

SMALL = {"num_envs": 4, "n_steps": 8, "hidden": (8,), "seed": 0, "device": "cpu"}
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
LEVEL, STREAM, TICKETS, SCORES, TABLE, IS_LOADED = (
    1,
    np.random.default_rng(0),
    itertools.count(),
    [],
    None,
    False,
)


def table():
    global TABLE, IS_LOADED
    if not IS_LOADED:
        TABLE, IS_LOADED = np.arange(9.0), True
    return TABLE


class Sharer(gymnasium.Env):
    observation_space, action_space, made = Box(0, 99, (1,)), Discrete(2), 0

    def __init__(self, how="", log=None):
        self.how, self.log, self.resets = how, log, 0
        Sharer.made += how == "class"

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.resets = 0, self.resets + 1
        if self.how == "tickets":
            next(TICKETS)
        return np.zeros(1, np.float32), {"action_mask": np.ones(2)}

    def step(self, action):
        until = time.thread_time() + 1e-4
        while time.thread_time() < until:
            pass
        self.steps += 1
        if self.how == "stream":
            STREAM.random()
        elif self.how == "argument":
            self.log.append(0)
        elif self.how == "at the end" and self.steps == 60:
            SCORES.append(0)
        reward = LEVEL * table()[action] + self.resets
        info = {"action_mask": np.ones(2)}
        return self.np_random.random(1, np.float32), reward, self.steps == 60, False, info


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(machine, "usable_cores", lambda: 2)
    spec = gymnasium.envs.registration.EnvSpec("Sharer-v0", Sharer, disable_env_checker=True)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    monkeypatch.setitem(globals(), "IS_LOADED", False)


@pytest.mark.parametrize("how", ["", "class", "tickets", "stream", "argument", "at the end"])
def test_envs_that_share_state_stay_in_process(how):
    agent = pyacrl.A2C("Sharer-v0", env_kwargs={"how": how, "log": []}, **SMALL)
    assert hasattr(agent.envs, "processes") == (how == "")
    agent.close()


def test_a_global_that_workers_cannot_see_change_is_an_error_but_a_cache_is_not(monkeypatch):
    agent = pyacrl.A2C("Sharer-v0", **SMALL)
    agent.learn(64, lambda _: agent.evaluate(1).mean > 0)
    monkeypatch.setitem(globals(), "LEVEL", 2)
    with pytest.raises(ValueError, match=r"test_sharing\.LEVEL has changed.*'sync'"):
        agent.learn(32)
    agent.close()


def test_resting_workers_start_when_they_are_needed_and_give_the_same_run(tmp_path):
    before = len(multiprocessing.active_children())
    pyacrl.A2C("Sharer-v0", vectorization_mode="sync", **SMALL).learn(64).save(tmp_path / "agent")
    twin = pyacrl.load(tmp_path / "agent").learn(64)
    for first_use in (lambda agent: None, lambda agent: agent.envs.get_attr("how")):
        agent = pyacrl.load(tmp_path / "agent", vectorization_mode="auto")
        (
            agent.predict(np.zeros(1), action_masks=[1, 1]),
            agent.evaluate(1),
            agent.save(tmp_path / "b"),
        )
        assert len(multiprocessing.active_children()) == before
        first_use(agent)
        assert flat_weights(agent.learn(64).policy).tolist() == flat_weights(twin.policy).tolist()
        assert len(agent.envs.processes) == 2
        agent.close()
