"""Evaluating never disturbs training, and never takes the user's own env for a copy."""

import functools
import logging
import random
import sys
import warnings
from unittest import mock

import gymnasium
import numpy as np
import pytest
import torch
from oracle import flat_weights
from scripted import CountingEnv, CountingTensors, counting_envs, logged_episodes
from stable_baselines3.common.monitor import Monitor

import pyacrl
from pyacrl import A2C
from pyacrl.training import evaluation

SMALL = {"n_steps": 8, "hidden": (8,), "seed": 0, "threads": 1, "device": "cpu"}
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


class Closable(CountingEnv):
    is_closed = False

    def close(self):
        self.is_closed = True


class Holder:
    def __init__(self, env):
        self.envs = {"train": [env]}

    def get(self):
        return self.envs["train"][0]


ONCE = {
    "itself": lambda env: env,
    "closure": lambda env: lambda: env,
    "wrapped": lambda env: lambda: gymnasium.wrappers.TimeLimit(env, 99),
    "partial": lambda env: functools.partial(gymnasium.Wrapper, env),
    "method": lambda env: Holder(env).get,
}


@pytest.mark.parametrize("way", ONCE)
def test_an_env_that_exists_once_is_trained_on_and_left_open(way):
    env = Closable(length=10)
    A2C(ONCE[way](env), **SMALL).close()
    agent = A2C(ONCE[way](env), **SMALL).learn(16)
    assert agent.evaluate(2).returns.tolist() == [55, 55]
    assert agent.learn(24).metrics.episode_length == 10
    np.testing.assert_array_equal(agent.buffer.rewards, agent.buffer.observations[..., 0] + 1)
    agent.close()
    assert not env.is_closed


def test_envs_that_were_made_for_the_agent_are_closed():
    made = []
    agent = A2C(lambda: made.append(Closable()) or made[-1], num_envs=2, **SMALL)
    agent.evaluate(1)
    assert [env.is_closed for env in made] == [False, False, True]
    agent.close()
    assert all(env.is_closed for env in made)


def test_one_env_cannot_be_several():
    env = CountingEnv()
    for given in (env, lambda: env):
        with pytest.raises(ValueError, match="a function that makes a new"):
            A2C(given, num_envs=2, **SMALL)
        with pytest.raises(TypeError, match="cannot be copied"):
            pyacrl.A3C(given, **SMALL).learn(1)


@pytest.mark.parametrize("kind", ["vector", "tensors", "instance", "function", "given again"])
def test_envs_in_training_are_not_played(kind):
    one = CountingEnv(length=50)
    envs = {"tensors": CountingTensors(2), "instance": one, "function": lambda: one}.get(kind)
    envs = envs or counting_envs(2, length=50)
    agent = A2C(envs, **SMALL)
    with pytest.raises(ValueError, match="env="):
        agent.learn(800, lambda _: agent.evaluate(1, envs if kind == "given again" else None))
    agent.learn(800, lambda _: agent.evaluate(1, CountingEnv))
    assert agent.metrics.episode_length == (3 if kind == "tensors" else 50)


def test_nor_between_calls_too_short_for_an_episode():
    agent = A2C(counting_envs(1, length=50), **SMALL)
    for _ in range(3):
        assert agent.learn(56).evaluate(1).lengths == agent.evaluate(1).lengths == 50
    with pytest.raises(ValueError, match="before training has seen one end"):
        agent.learn(8).evaluate(1)


class DrawsGlobally(CountingEnv):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, np.random.random() + random.random() + torch.rand(()).item(), *rest


def test_the_global_streams_are_trainings_alone():
    def train(callback):
        np.random.seed(0), random.seed(0), torch.manual_seed(0)
        agent = A2C(DrawsGlobally, **SMALL)
        return flat_weights(agent.learn(40, lambda _: callback(agent)).policy)

    scores = []
    assert torch.equal(train(id), train(lambda agent: scores.append(agent.evaluate(2).mean)))
    assert len(set(scores)) == 1  # the same episodes each time


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_training_videos_are_kept(mode, tmp_path):
    folder = tmp_path / "videos"

    class Recorder(gymnasium.wrappers.RecordVideo):  # writes no frames, so needs no moviepy
        def stop_recording(self):
            (folder / self._video_name).open("x").close()
            self.recording, self.recorded_frames = False, []

    def make():
        env = CountingEnv(length=4)
        env.render_mode, env.render = "rgb_array", lambda: np.zeros((2, 2, 3), np.uint8)
        with mock.patch.dict(sys.modules, moviepy=np), warnings.catch_warnings(action="ignore"):
            return Recorder(env, str(folder), episode_trigger=lambda episode: episode == 2)

    agent = A2C(make, vectorization_mode=mode, **SMALL).learn(80)
    agent.evaluate(4)
    agent.evaluate(4)
    agent.close()
    assert (folder / "rl-video-episode-2").exists() and len([*folder.iterdir()]) == 3


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_monitors_log_is_kept(mode, tmp_path):
    def make():
        return Monitor(CountingEnv(length=4), str(tmp_path / "monitor.csv"))

    agent = A2C(make, vectorization_mode=mode, **SMALL).learn(80)
    agent.evaluate(3)
    agent.learn(8).close()
    assert logged_episodes(tmp_path) == 22
    assert [path.name for path in tmp_path.iterdir()] == ["monitor.csv"]


def test_the_command_keeps_it_too(run, tmp_path):
    (tmp_path / "logged.py").write_text(
        "import gymnasium\nfrom stable_baselines3.common.monitor import Monitor\n"
        "def make(): return Monitor(gymnasium.make('Pendulum-v1'), 'monitor.csv')\n"
    )
    assert run("train logged:make --algo a2c --total-steps 1000 --eval-episodes 2")[0] == 0
    assert logged_episodes(tmp_path) == 5


def test_an_endless_episode_gets_progress_and_then_an_error(monkeypatch, caplog):
    monkeypatch.setattr(evaluation, "_SILENCE", 1e-3)
    agent = A2C("CliffWalking-v1", **SMALL)
    agent.policy.actor[-1].bias.data[0] = 100  # up, into the wall
    with caplog.at_level(logging.WARNING), pytest.raises(RuntimeError, match="after 100,000 steps"):
        agent.evaluate(2)
    assert "0 of 2 episodes have ended" in caplog.text


def test_long_episodes_are_played_where_something_shows_that_they_end(monkeypatch):
    monkeypatch.setattr(evaluation, "_ENDLESS", 20)
    assert A2C("Pendulum-v1", **SMALL).evaluate(1).lengths == 200
    assert A2C("Pendulum-v1", vectorization_mode="sync", **SMALL).evaluate(1).lengths == 200
    assert A2C(lambda: CountingEnv(length=50), **SMALL).learn(50).evaluate(1).lengths == 50
