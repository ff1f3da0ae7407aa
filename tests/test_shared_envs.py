"""Envs that their owner goes on using, or has wrapped with statistics of their own."""

import copy
import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from oracle import flat_weights
from scripted import CountingEnv, CountingTensors, counting_envs

from pyacrl import PPO, make_vec

SMALL = {"n_steps": 4, "n_epochs": 1, "hidden": (8,), "seed": 0, "threads": 1, "device": "cpu"}
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_final_observation_outlasts_the_reset_that_reuses_its_array(mode):
    envs = SyncVectorEnv([CountingEnv] * 2, autoreset_mode=mode)
    agent = PPO(envs, learning_rate=0, **SMALL).learn(1)
    assert agent.value([3.0]) != agent.value([0.0])
    np.testing.assert_allclose(agent.buffer.final_values[2], agent.value([3.0]), 1e-5)
    assert [type(env) for env in envs.envs] == [CountingEnv] * 2


@pytest.mark.parametrize("kind", ["vector", "wrapped", "tensors", "local", "workers"])
@pytest.mark.parametrize(("move", "first"), [("none", 1), ("reset", 0), ("step", 0)])
def test_training_starts_anew_only_if_someone_has_moved_the_envs(kind, move, first):
    inner = CountingTensors(2) if kind == "tensors" else counting_envs(2)
    given = wrappers.vector.ClipReward(inner, 0, 9) if kind == "wrapped" else inner
    given = CountingEnv if kind in ("local", "workers") else given
    mode = "async" if kind == "workers" else "auto"
    agent = PPO(given, num_envs=2, vectorization_mode=mode, **SMALL).learn(1)
    envs = agent.envs if given is CountingEnv else inner
    if move == "reset":
        envs.reset(seed=0)
    elif move == "step":
        envs.step(inner.count * 0 if kind == "tensors" else np.zeros((2, 1), np.float32))
    buffer = agent.learn(1).buffer
    assert buffer.observations[0].tolist() == [[first]] * 2
    np.testing.assert_array_equal(buffer.rewards, buffer.observations[..., 0] + 1)
    assert agent.metrics.episode_length == 3
    agent.close()


@pytest.mark.parametrize("move", ["reset", "step", "callback", "another agent"])
def test_moved_native_envs_are_noticed(move, engine):
    envs = make_vec("CartPole-v1", 2)
    agent, other = (PPO(envs, engine=engine, **SMALL).learn(1) for _ in range(2))
    agent.learn(1, (lambda _: envs.reset() and None) if move == "callback" else None)
    if move == "another agent":
        other.learn(1)
        agent.learn(1)
        other.learn(1)
    elif move != "callback":
        envs.reset() if move == "reset" else envs.step([0, 0])
    before, after = agent.learn(1).buffer.observations[:2]
    np.testing.assert_allclose(after[:, 0], before[:, 0] + 0.02 * before[:, 1], atol=1e-7)


def test_a_watched_env_can_still_be_copied():
    envs = counting_envs(1, length=50)
    PPO(envs, **SMALL).learn(1)
    for twin in (copy.deepcopy(envs), pickle.loads(pickle.dumps(envs)), envs):
        assert twin.step(np.zeros((1, 1), np.float32))[0] == 5


def normalized():
    env = gymnasium.make("Pendulum-v1", max_episode_steps=6)
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(env))


@pytest.mark.parametrize("kind", ["outer", SyncVectorEnv, AsyncVectorEnv])
def test_evaluation_leaves_the_statistics_of_wrappers_alone(kind):
    if kind == "outer":
        inner = wrappers.vector.NormalizeObservation(make_vec("Pendulum-v1", 2))
        envs = wrappers.vector.NormalizeReward(inner)
    else:
        envs = kind([normalized] * 2)

    def statistics():
        found = [inner.obs_rms, envs.return_rms] if kind == "outer" else []
        found = found or [*envs.get_attr("obs_rms"), *envs.get_attr("return_rms")]
        return [(each.count, each.mean.tolist(), each.var.tolist()) for each in found]

    agent = PPO(envs, **SMALL).learn(16)
    before = statistics()
    agent.evaluate(2)
    agent.evaluate(2, env=envs)
    assert statistics() == before
    agent.learn(1)
    assert all(new[0] > old[0] for new, old in zip(statistics(), before, strict=True))
    envs.close()


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_fresh_copies_normalise_as_the_training_envs_do(mode):
    def make():
        return wrappers.NormalizeObservation(gymnasium.make("Pendulum-v1", max_episode_steps=6))

    agent = PPO(make, vectorization_mode=mode, **SMALL).learn(40)
    agent.policy.actor[-1].weight.data *= 100
    (learnt,) = agent.envs.get_attr("obs_rms")
    env, expected = gymnasium.make("Pendulum-v1"), 0
    observation, _ = env.reset(seed=5)
    for _ in range(6):
        seen = (observation - learnt.mean) / np.sqrt(learnt.var + 1e-8)
        observation, reward, *_ = env.step(agent.predict(seen))
        expected += reward
    assert agent.evaluate(1, seed=5).mean == pytest.approx(expected, 1e-5)
    assert flat_weights(agent.learn(1).policy).isfinite().all()
    agent.close()
