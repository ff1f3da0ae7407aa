"""Gymnasium's envs here and in workers, EnvPool, Atari and tensor envs."""

import functools
import math
import multiprocessing
import os
import signal
import time

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from oracle import NoiseEnv, flat_weights
from scripted import CountingEnv, CountingTensors, counting_envs

import pyacrl
from pyacrl import PPO
from pyacrl.config import CONFIGS

SMALL = {"n_steps": 8, "hidden": (8,), "seed": 0, "threads": 1}
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.mark.parametrize(
    "make",
    [
        CountingEnv,
        functools.partial(gymnasium.make, "Pendulum-v1", max_episode_steps=5),
        functools.partial(
            NoiseEnv, Dict(a=Box(0, 1, (2,), np.float64), b=Discrete(3)), Discrete(4), masked=True
        ),
    ],
)
def test_every_way_of_stepping_gives_the_same_run(make, device):
    settings = SMALL | {"num_envs": 3, "device": device}
    agents = [
        PPO(SyncVectorEnv([make] * 3, autoreset_mode="Disabled"), **settings),
        PPO(make, **settings),
        PPO(make, vectorization_mode="async", **settings),
    ]
    assert len(multiprocessing.active_children()) == 1
    runs = [
        (flat_weights(agent.learn(72).policy).tolist(), agent.evaluate(4).returns.tolist())
        for agent in agents
    ]
    for agent in agents:
        agent.close()
    assert runs[0] == runs[1] == runs[2]
    assert not multiprocessing.active_children()


class Unpicklable(Exception):
    def __init__(self, part, why):
        super().__init__(f"the {part} {why}")
        self.callback = lambda: None


class Fragile(CountingEnv):
    """Misbehaves on its third step, while `armed` exists."""

    def __init__(self, fault, armed):
        super().__init__(length=50)
        self.fault, self.armed = fault, armed

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.is_odd = seed % 2
        return super().reset(seed=seed)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        if observation[0] != 3 or not self.armed.exists():
            return observation, reward, *rest
        match self.fault:
            case "raises":
                raise Unpicklable("gearbox", "jammed")
            case "exits":
                os._exit(3)
            case "killed beside a stuck one":
                time.sleep(60) if self.is_odd else os.kill(os.getpid(), signal.SIGKILL)
            case "shape":
                observation = np.zeros(2, np.float32)
            case "reward":
                reward = [1.0, 2.0]
            case "nan":
                observation = observation * math.nan
        return observation, reward, *rest


@pytest.mark.parametrize(
    ("mode", "fault", "message"),
    [
        *(
            (mode, *case)
            for mode in ("sync", "async")
            for case in [
                ("raises", "the gearbox jammed"),
                ("shape", r"must have shape \(1,\), not \(2,\)"),
                ("reward", "reward must have shape"),
                ("nan", "observation of env 0 at step 3"),
            ]
        ),
        ("async", "exits", r"worker process of env \d died: exit code 3"),
        ("async", "killed beside a stuck one", r"worker process of env \d died: Killed"),
    ],
)
def test_a_failing_env_is_named_and_training_can_go_on(mode, fault, message, tmp_path):
    armed = tmp_path / "armed"
    armed.touch()
    agent = PPO(lambda: Fragile(fault, armed), num_envs=2, vectorization_mode=mode, **SMALL)
    before = flat_weights(agent.policy)
    with pytest.raises(Exception, match=f"(?s){message}.*Fragile"):
        agent.learn(1)
    assert fault == "nan" or not multiprocessing.active_children()
    assert torch.equal(flat_weights(agent.policy), before)
    armed.unlink()
    assert agent.learn(1).evaluate(1).mean == sum(range(51))
    agent.close()
    assert not multiprocessing.active_children()


def test_a_ready_batch_of_workers_is_ended_when_one_dies(tmp_path):
    envs = AsyncVectorEnv([lambda: Fragile("exits", tmp_path), lambda: CountingEnv(50)])
    with pytest.raises(RuntimeError, match="env 0 died: exit code 3"):
        PPO(envs, **SMALL).learn(1)
    assert not multiprocessing.active_children()


def test_workers_outlast_ctrl_c_and_draw_different_global_numbers():
    def make():
        return gymnasium.wrappers.TransformReward(CountingEnv(), lambda _: np.random.random())

    agent = PPO(make, num_envs=2, vectorization_mode="async", **SMALL)
    os.kill(agent.envs.processes[0].pid, signal.SIGINT)
    assert len(np.unique(agent.learn(1).buffer.rewards)) == 16
    agent.close()


def test_a_refused_agent_leaves_no_workers():
    with pytest.raises(ValueError, match="cnn"):
        PPO("CartPole-v1", num_envs=2, vectorization_mode="async", network="cnn")
    assert not multiprocessing.active_children()


def test_a_tensor_env_gives_the_same_run_as_its_gymnasium_twin(device, engine):
    settings = SMALL | {"engine": engine, "log_std_init": 1}
    tensors, arrays = CountingTensors(3, device), counting_envs(3)
    agent, twin = PPO(tensors, **settings), PPO(arrays, device=device, **settings)
    assert agent.device.type == device
    assert torch.equal(flat_weights(agent.learn(48).policy), flat_weights(twin.learn(48).policy))
    sent = torch.cat(tensors.actions, 1).tolist()
    assert sent == [env.actions for env in arrays.envs]
    assert np.abs(sent).max() == 1
    assert agent.evaluate(5).returns.tolist() == [6] * 5
    assert agent.predict(tensors.count).device == tensors.count.device


def test_a_tensor_env_must_say_where_truncated_episodes_stopped(device):
    env = CountingTensors(2, device)
    env.step = lambda actions: (*CountingTensors.step(env, actions)[:4], {})
    with pytest.raises(ValueError, match="truncated"):
        PPO(env, **SMALL).learn(1)
    del env.single_action_space
    with pytest.raises(TypeError, match="needs single_action_space"):
        PPO(env)


@pytest.mark.parametrize("name", CONFIGS)
def test_every_trainer_takes_workers_and_tensors(name):
    trainer = getattr(pyacrl, name.upper())
    crew = {"num_workers": 2} if name == "a3c" else {}
    agent = trainer(CountingEnv, num_envs=2, vectorization_mode="async", **crew, **SMALL)
    assert agent.learn(64).metrics.episode_return == 6
    agent.close()
    if name == "a3c":
        with pytest.raises(TypeError, match="cannot be copied"):
            trainer(CountingTensors(2))
    else:
        assert trainer(CountingTensors(2), **SMALL).learn(64).metrics.episode_return == 6


@pytest.mark.filterwarnings("ignore:.*precision lowered", "ignore::DeprecationWarning")
def test_envpool():
    envpool = pytest.importorskip("envpool")
    ready = envpool.make_gymnasium("Pendulum-v1", num_envs=3, max_episode_steps=5)
    agent = PPO(ready, **SMALL).learn(72)
    assert (agent.metrics.episode_length, agent.metrics.episodes, agent.engine) == (5, 12, "fused")
    assert agent.evaluate(4).lengths.tolist() == [5] * 4

    def train():
        agent = PPO("CartPole-v1", num_envs=4, vectorization_mode="envpool", **SMALL).learn(200)
        assert agent.metrics.episode_return == agent.metrics.episode_length
        return flat_weights(agent.policy).tolist(), agent.evaluate(6).returns.tolist()

    assert train() == train()
    with pytest.raises(ValueError, match="batch_size"):
        PPO(envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2))


def test_atari_frames_are_preprocessed_and_stay_bytes():
    pytest.importorskip("ale_py")
    agent = PPO("ALE/Pong-v5", num_envs=2, n_epochs=1, device="cpu", **SMALL).learn(1)
    frames = agent.buffer.observations
    assert (frames.shape, frames.dtype) == ((8, 2, 4, 84, 84), np.uint8)
    np.testing.assert_array_equal(frames[1:, :, :-1], frames[:-1, :, 1:])
    assert "CnnPolicy" in agent.engine_reason
    with pytest.raises(ValueError, match="did you mean 'ALE/Pong-v5'"):
        PPO("ALE/Pongg-v5")
    agent.close()


def test_an_atari_time_limit_is_bootstrapped():
    pytest.importorskip("ale_py")
    settings = {"autoreset_mode": "SameStep", "max_num_frames_per_episode": 20, "noop_max": 0}
    envs = gymnasium.make_vec("ale_py:ALE/Pong-v5", 1, **settings)
    agent = pyacrl.A2C(envs, network="mlp", activation="relu", device="cpu", **SMALL).learn(1)
    assert agent.buffer.truncated.any()
    assert agent.buffer.final_values[agent.buffer.truncated].all()
    assert agent.evaluate(2).returns.tolist() == [0, 0]


def test_every_callback_hears_each_iteration_and_any_can_stop_the_run():
    heard = []
    callbacks = [lambda metrics: metrics.steps < 24, lambda metrics: heard.append(metrics.steps)]
    assert PPO(CountingEnv, **SMALL).learn(800, callbacks).num_timesteps == 24
    assert heard == [8, 16, 24]
