"""Worker processes, ours and the user's: their randomness, their start and their failures."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv
from scripted import CountingEnv, logged_episodes
from stable_baselines3.common.monitor import Monitor

import pyacrl
from pyacrl import A2C
from pyacrl.checkpoint import container

SMALL = {"n_steps": 8, "hidden": (8,), "seed": 0, "threads": 1, "device": "cpu"}
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture(autouse=True)
def no_worker_is_left():
    yield
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("draw", [lambda: torch.rand(()).item(), random.random, np.random.random])
@pytest.mark.parametrize("at", ["each step", "construction"])
def test_each_global_stream_is_distinct_and_repeats(draw, at):
    def make():
        once = draw()
        pay = (lambda _: draw()) if at == "each step" else (lambda _: once)
        return gymnasium.wrappers.TransformReward(CountingEnv(), pay)

    def rewards():
        agent = A2C(make, num_envs=3, vectorization_mode="async", **SMALL).learn(1)
        agent.close()
        return agent.buffer.rewards[0].tolist()

    assert len(set(first := rewards())) == 3 and rewards() == first


SCRIPT = """
import multiprocessing, gymnasium, pyacrl
from gymnasium.envs.classic_control import PendulumEnv
def main():
    multiprocessing.set_start_method({method!r})
    gymnasium.register("Mine-v0", PendulumEnv, max_episode_steps=4)
    agent = pyacrl.A2C(lambda: gymnasium.make("Mine-v0"), vectorization_mode="async").learn(5)
    print(agent.metrics.episode_length)
    agent.close()
{start}
"""


@pytest.mark.parametrize(
    ("method", "start"), [("forkserver", "main()"), ("spawn", "if __name__ == '__main__': main()")]
)
def test_workers_know_ids_registered_at_run_time(method, start, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT.format(method=method, start=start))
    settings = os.environ | {"PYTHONPATH": os.path.dirname(pyacrl.__path__[0])}
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, env=settings)
    assert done.stdout == "4.0\n", done.stderr


class Fails(CountingEnv):
    """At its 20th step, if `armed` exists."""

    def __init__(self, how, armed):
        super().__init__(length=4)
        self.how, self.armed, self.pay = how, armed, 1

    def step(self, action):
        if len(self.actions) == 19 and self.armed.exists():
            self.armed.unlink()
            if self.how == "raises":
                raise OSError("jammed")
            if self.how == "dies":
                os._exit(1)
            os.kill(os.getppid(), signal.SIGINT)
            if self.how == "ctrl-c at a terminal":
                raise KeyboardInterrupt
        observation, _, *rest = super().step(action)
        return observation.copy(), self.pay, *rest


@pytest.mark.parametrize("how", ["raises", "dies", "ctrl-c"])
def test_a_failure_loses_no_statistic_edit_or_log(how, tmp_path):
    (armed := tmp_path / "armed").touch()

    def make():
        monitored = Monitor(Fails(how, armed), str(tmp_path / "monitor.csv"))
        return gymnasium.wrappers.NormalizeObservation(monitored)

    agent = A2C(make, vectorization_mode="async", **SMALL)
    agent.envs.set_attr("pay", 2)
    with pytest.raises((RuntimeError, KeyboardInterrupt)):
        agent.learn(80)
    agent.save(tmp_path / "agent")
    (saved,) = container.read(tmp_path / "agent")["wrappers"]["obs_rms"]
    assert saved["count"] > 16 and agent.evaluate(1).mean == 8
    assert agent.learn(8).envs.get_attr("obs_rms")[0].count > saved["count"] + 8
    assert (agent.buffer.rewards == 2).all()
    agent.close()
    assert logged_episodes(tmp_path) >= 6


def test_statistics_are_not_dropped_by_loading_onto_an_env_without_them(tmp_path):
    def make():
        return gymnasium.wrappers.NormalizeObservation(CountingEnv())

    A2C(make, **SMALL).learn(8).save(tmp_path / "agent")
    with pytest.raises(ValueError, match="wrap it as the training env was"):
        pyacrl.load(tmp_path / "agent", CountingEnv)


@pytest.mark.filterwarnings("ignore:.*ERROR")
@pytest.mark.parametrize("how", ["ctrl-c", "ctrl-c at a terminal"])
def test_a_users_workers_outlast_ctrl_c(how, tmp_path):
    (armed := tmp_path / "armed").touch()
    envs = AsyncVectorEnv([lambda: Fails(how, armed), lambda: CountingEnv(4)])
    agent = A2C(envs, **SMALL)
    with pytest.raises(KeyboardInterrupt):
        agent.learn(800)
    assert envs.reset()[0].tolist() == [[0], [0]]
    assert agent.learn(32).metrics.episode_length == 4
    envs.close()


class Still(CountingEnv):
    def step(self, action):
        return np.zeros(1, np.float32), *super().step(action)[1:]


@pytest.mark.parametrize("kind", [CountingEnv, Still])
def test_a_final_observation_that_a_users_worker_overwrites_is_refused(kind):
    envs = AsyncVectorEnv([kind], autoreset_mode="SameStep")
    agent = A2C(envs, **SMALL)
    if kind is Still:  # it only looks overwritten
        assert agent.learn(8).metrics.episodes == 2
    else:
        with pytest.raises(ValueError, match="reuses its observation array"):
            agent.learn(8)
    envs.close()
