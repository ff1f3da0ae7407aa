import contextlib
import math

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from oracle import flat_weights
from scripted import CountingEnv, counting_envs
from torch import nn

import pyacrl
from pyacrl import A2C, PPO, make_vec
from pyacrl.config import CONFIGS

SMALL = {"n_steps": 8, "n_epochs": 1, "hidden": (8,), "seed": 0, "threads": 1}


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"gamma": 1.5}, ValueError, "gamma must be between 0 and 1"),
        ({"num_envs": 0}, ValueError, "num_envs must be at least 1"),
        ({"n_steps": 2.5}, TypeError, "n_steps must be an integer"),
        ({"batch_size": True}, TypeError, "batch_size"),
        ({"learning_rate": math.nan}, ValueError, "learning_rate"),
        ({"learning_rate": 3e4}, ValueError, "learning_rate must be between 0 and 1"),
        ({"learning_rate": 10**400}, ValueError, "learning_rate"),
        ({"learning_rate": lambda left: left}, TypeError, "learning_rate_schedule"),
        ({"gama": 0.9}, TypeError, "did you mean 'gamma'"),
        ({"activation": "rleu"}, ValueError, "did you mean 'relu'"),
        ({"hidden": 64}, TypeError, "hidden must be a tuple"),
        ({"hidden": (64, 0)}, ValueError, "hidden"),
        ({"normalize": "no"}, TypeError, "True or False"),
        ({"normalize": np.ones(2)}, TypeError, "True or False"),
        ({"seed": -1}, ValueError, "seed"),
        ({"threads": 10**6}, ValueError, "threads"),
        ({"device": "gpu"}, ValueError, "unknown device"),
        ({"device": "cuda:99"}, RuntimeError, "not available"),
        ({"n_steps": 2**31 - 1, "num_envs": 4096}, MemoryError, "GiB"),
        ({"hidden": (10**7, 10**7)}, MemoryError, "GiB"),
        ({"policy": "MlpPolicy"}, TypeError, "torch.nn.Module"),
        ({"policy": nn.Tanh()}, ValueError, "no parameters"),
        ({"policy": nn.Linear(4, 2), "hidden": (8,)}, ValueError, "hidden"),
        ({"env": "CartPol-v1"}, ValueError, "did you mean 'CartPole-v1'"),
        ({"network": "cnn"}, ValueError, "2 to 4 axes"),
        ({"recurrent": "rnn"}, ValueError, "unknown recurrent 'rnn'"),
        ({"env": "ALE/Pong-v5", "vectorization_mode": "async"}, ValueError, "ale-py's"),
        ({"env": 3}, TypeError, "a function that makes"),
        ({"env": lambda: 3}, TypeError, "must return a gymnasium.Env"),
    ],
)
def test_bad_settings(settings, error, message):
    with pytest.raises(error, match=message):
        PPO(**{"env": "CartPole-v1"} | settings)


def test_settings_that_do_not_belong():
    with pytest.raises(TypeError, match="unknown setting 'clip_range'"):
        A2C("CartPole-v1", clip_range=0.1)
    with pytest.raises(ValueError, match="the env has 2"):
        PPO(make_vec("CartPole-v1", 2), num_envs=3)
    with pytest.raises(ValueError, match="unknown env"):
        PPO.from_preset("CartPole-v7")


def learned_state(agent):
    buffer = agent.buffer
    statistics = *buffer.observation_mean.tolist(), *buffer.observation_variance.tolist()
    return flat_weights(agent.policy).tolist(), statistics, buffer.reward_scale, agent.num_timesteps


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    ("step", "fault", "message"),
    [
        (5, {"observation": np.float32([math.inf])}, "observation of env 2 at step 6"),
        (7, {"observation": np.float32([math.nan])}, "of env 2"),
        (7, {"observation": np.float32([math.inf])}, "env 2 at step 7 .* check the observation"),
        (5, OSError("the simulator died"), "the simulator died"),
    ],
)
def test_a_bad_step_changes_no_weight_or_statistic(engine, device, mode, step, fault, message):
    envs = counting_envs(3, mode, length=50)
    agent = PPO(envs, engine=engine, device=device, normalize=True, **SMALL).learn(1)
    before = learned_state(agent)
    envs.envs[2].faults[8 + step] = fault
    with pytest.raises((ValueError, OSError), match=message):
        agent.learn(1)
    assert learned_state(agent) == before
    assert agent.learn(1).num_timesteps == 48
    assert flat_weights(agent.policy).isfinite().all()


@pytest.mark.parametrize("reward", [math.nan, 1e300])
def test_a_bad_reward_is_named_before_anything_changes(engine, device, reward):
    envs = counting_envs(3)
    agent = PPO(envs, engine=engine, device=device, normalize=True, **SMALL).learn(1)
    before = learned_state(agent)
    envs.envs[2].faults[8 + 5] = {"reward": reward}
    with pytest.raises(ValueError, match="reward of env 2 at step 5"):
        agent.learn(1)
    assert learned_state(agent) == before
    assert agent.learn(1).num_timesteps == 48


@pytest.mark.parametrize("name", CONFIGS)
def test_every_trainer_goes_on_once_the_env_has_recovered(name):
    faults = {5: {"reward": math.nan}}

    def make():
        env = CountingEnv()
        env.faults = faults
        return env

    agent = getattr(pyacrl, name.upper())(make, n_steps=8, hidden=(8,), normalize=True, threads=1)
    with pytest.raises(ValueError, match="reward"):
        agent.learn(8)
    assert agent.learn(32).metrics.episode_return == 6


@pytest.mark.parametrize("mode", [*AutoresetMode, None])
@pytest.mark.parametrize("observation", [math.inf, -1e300])
def test_an_infinite_final_observation_is_not_bootstrapped_from(engine, device, mode, observation):
    envs = counting_envs(1, mode, dtype=float) if mode else lambda: CountingEnv(dtype=float)
    agent = PPO(envs, engine=engine, device=device, **SMALL | {"n_steps": 3})
    before = flat_weights(agent.policy)
    agent.envs.envs[0].faults[2] = {"observation": np.array([observation])}
    with pytest.raises(ValueError, match=r"final_value of env 0 at step 2 .* the observation"):
        agent.learn(1)
    assert torch.equal(flat_weights(agent.policy), before)


def test_a_nan_critic_is_reported(engine, device):
    agent = PPO("CartPole-v1", engine=engine, device=device, **SMALL)
    nn.init.constant_(agent.policy.critic[0].weight, math.nan)
    with pytest.raises(ValueError, match="critic's output is not finite"):
        agent.value(np.zeros(4))


@contextlib.contextmanager
def default_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, default_float64])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in CONFIGS if name != "a3c"),
        ("a3c", {"num_workers": 1}),
        ("ppo", {"recurrent": "lstm", "engine": "auto", "n_epochs": 1}),
    ],
)
def test_torch_modes_change_nothing(mode, name, settings, engine):
    def make():
        envs = make_vec("Pendulum-v1", 2, max_episode_steps=5)
        common = {"n_steps": 8, "hidden": (8,), "seed": 0, "threads": 1, "engine": engine}
        return getattr(pyacrl, name.upper())(envs, **common | settings)

    expected, made_before = flat_weights(make().learn(1).learn(1).policy), make()
    with mode():
        agents = made_before.learn(1), make().learn(1)
        assert all(agent.evaluate(1).lengths == 5 for agent in agents)
    assert all(torch.equal(flat_weights(agent.learn(1).policy), expected) for agent in agents)


def test_an_overflowing_gradient_is_not_followed(engine, device):
    envs = counting_envs(1)
    envs.envs[0].faults[2] = {"reward": 1e38}
    agent = PPO(envs, engine=engine, device=device, **SMALL)
    before = flat_weights(agent.policy)
    with pytest.raises(ValueError, match="not finite"):
        agent.learn(1)
    assert torch.equal(flat_weights(agent.policy), before)
    assert flat_weights(agent.learn(1).policy).isfinite().all()


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_nan_weights_are_reported(engine, device, env):
    agent = PPO(env, engine=engine, device=device, **SMALL)
    nn.init.constant_(agent.policy.actor[0].weight, math.nan)
    for call in (agent.learn, agent.evaluate):
        with pytest.raises(ValueError, match=r"NaN|not finite"):
            call(1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda agent: agent.learn(-1), ValueError, "steps must be at least 0"),
        (lambda agent: agent.learn(1.5), TypeError, "steps must be an integer"),
        (lambda agent: agent.learn(1000), ValueError, "raise total_steps"),
        (lambda agent: agent.learn(8, callback=3), TypeError, "callback"),
        (lambda agent: agent.learn(8, lambda _: agent.learn(8)), RuntimeError, "already learning"),
        (lambda agent: agent.predict(np.zeros(3)), ValueError, r"shape \(4,\)"),
        (lambda agent: agent.predict((np.zeros(4), {})), ValueError, "observation"),
        (lambda agent: agent.predict(None), TypeError, "real numbers"),
        (lambda agent: agent.value([0, 0, 0, math.nan]), ValueError, "not finite"),
        (lambda agent: agent.evaluate(0), ValueError, "episodes"),
        (lambda agent: agent.evaluate(1, "Acrobot-v1"), ValueError, "spaces"),
        (lambda agent: agent.evaluate(1, max_steps=2), RuntimeError, "had not ended"),
    ],
)
def test_a_bad_call_leaves_the_agent_usable(call, error, message):
    agent = PPO("CartPole-v1", total_steps=24, learning_rate_schedule="linear", **SMALL)
    with pytest.raises(error, match=message):
        call(agent)
    assert agent.learn().num_timesteps == 24


def test_evaluation_refuses_observations_numbered_differently():
    def shifted():
        space = gymnasium.spaces.Discrete(16, start=1)
        env = gymnasium.make("FrozenLake-v1")
        return gymnasium.wrappers.TransformObservation(env, lambda state: state + 1, space)

    with pytest.raises(ValueError, match="spaces"):
        PPO("FrozenLake-v1", **SMALL).evaluate(1, shifted)


def test_learning_after_close():
    agent = PPO("CartPole-v1", **SMALL)
    agent.close()
    with pytest.raises(RuntimeError, match="closed"):
        agent.learn(1)
