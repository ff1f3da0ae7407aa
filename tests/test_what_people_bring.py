"""Functions that make whole batches, Stable-Baselines3's VecEnvs, and keywords for envs."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from oracle import NoiseEnv, flat_weights
from scripted import CountingEnv, CountingTensors, counting_envs
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize
from test_scores import SINGLE, Pays50, Readings

import pyacrl
from pyacrl import A2C, PPO

SMALL = {"n_steps": 8, "hidden": (8,), "seed": 0, "threads": 1, "device": "cpu"}
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.mark.parametrize("name", ["A2C", "A3C"])
@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (lambda: counting_envs(3), {}),
        (lambda num_envs: counting_envs(num_envs), {"num_envs": 3}),
        (CountingTensors, {"num_envs": 3}),
        (lambda: DummyVecEnv([lambda: Copying()] * 3), {}),
    ],
)
def test_a_function_may_make_a_batch_which_can_then_be_copied(name, make, settings, tmp_path):
    agent, scores = getattr(pyacrl, name)(make, **settings, **SMALL), []
    agent.learn(96, lambda _: scores.append(agent.evaluate(4).mean)).save(tmp_path / "agent")
    assert agent.config.num_envs == 3 and agent.metrics.episode_return == 6 and set(scores) == {6}
    assert pyacrl.load(tmp_path / "agent", make).learn(24).num_timesteps == 120
    agent.close()
    assert agent.envs.closed


class Copying(CountingEnv):
    def step(self, action):
        observation, *rest = super().step(action)
        return observation.copy(), *rest


def test_what_such_a_function_would_ignore_is_refused():
    with pytest.raises(ValueError, match="num_envs is 5, but the env has 3"):
        A2C(lambda: counting_envs(3), num_envs=5)
    with pytest.raises(ValueError, match="whole batch"):
        A2C(lambda: counting_envs(3), vectorization_mode="async")
    envs = counting_envs(3)
    A2C(lambda: envs).close()
    assert not envs.closed


@pytest.mark.parametrize("kind", [DummyVecEnv, SubprocVecEnv])
@pytest.mark.parametrize(
    "make",
    [
        lambda: gymnasium.make("Pendulum-v1", max_episode_steps=5),
        lambda: NoiseEnv(Dict(a=Box(0, 1, (2,)), b=Discrete(3)), Discrete(4), masked=True),
    ],
)
def test_a_vec_env_gives_the_run_of_its_envs(kind, make):
    envs = kind([make] * 3, **({"start_method": "fork"} if kind is SubprocVecEnv else {}))
    ours, theirs = PPO(make, num_envs=3, **SMALL).learn(72), PPO(envs, **SMALL).learn(72)
    assert torch.equal(flat_weights(ours.policy), flat_weights(theirs.policy))
    envs.close()


@pytest.mark.parametrize(
    "make",
    [
        lambda: VecNormalize(DummyVecEnv([Pays50] * 2)),
        lambda: DummyVecEnv([SINGLE["clipped"][0]] * 2),
        lambda: VecNormalize(
            make_vec_env(
                Pays50,
                2,
                wrapper_class=gymnasium.wrappers.NormalizeReward,
                vec_env_cls=SubprocVecEnv,
                vec_env_kwargs={"start_method": "fork"},
            )
        ),
    ],
)
def test_a_vec_env_is_scored_by_its_own_rewards(make):
    agent = A2C(make, **SMALL).learn(160)
    assert agent.metrics.episode_return == agent.evaluate(3).mean == 1000
    agent.close()


def test_vec_normalize_is_saved_held_still_and_handed_on(tmp_path):
    def make():
        return VecNormalize(DummyVecEnv([Readings] * 2))

    envs = make()
    agent = PPO(envs, learning_rate=0, n_epochs=1, **SMALL | {"hidden": ()}).learn(600)
    agent.policy.actor[0].weight.data = torch.tensor([[-1.0], [1.0]])
    count = envs.obs_rms.count
    assert agent.evaluate(100).mean > 0.9 and agent.evaluate(100, make()).mean > 0.9
    assert envs.obs_rms.count == count and envs.training
    agent.save(tmp_path / "agent")
    assert pyacrl.load(tmp_path / "agent", make).evaluate(100).mean > 0.9


@pytest.mark.parametrize("mode", ["auto", "sync", "async"])
def test_keywords_reach_training_evaluation_and_checkpoints(mode, tmp_path):
    keywords = {"g": 0.0, "max_episode_steps": 5}
    agent = A2C("Pendulum-v1", env_kwargs=keywords, vectorization_mode=mode, **SMALL).learn(16)
    agent.save(tmp_path / "agent")
    expected = agent.evaluate(2, lambda: gymnasium.make("Pendulum-v1", **keywords)).returns
    for each in (agent, pyacrl.load(tmp_path / "agent")):
        assert each.envs.get_attr("g") == (0.0,) and each.metrics.episode_length == 5
        np.testing.assert_allclose(each.evaluate(2).returns, expected, 1e-5)
        each.close()
    assert pyacrl.load(tmp_path / "agent", counting_pendulum()).config.env_kwargs == {}


def counting_pendulum():
    return pyacrl.make_vec("Pendulum-v1", 1)


def test_keywords_that_cannot_take_effect_or_be_saved_are_refused():
    with pytest.raises(ValueError, match="made already"):
        A2C(counting_pendulum(), env_kwargs={"g": 1})
    with pytest.raises(TypeError, match="plain data"):
        A2C("Pendulum-v1", env_kwargs={"g": np.ones(1)})
    with pytest.raises(TypeError, match="gravity"):
        A2C("Pendulum-v1", env_kwargs={"gravity": 1})


def test_the_command_takes_keywords_and_a_function_of_batches(run, tmp_path):
    (tmp_path / "batches.py").write_text(
        "from scripted import counting_envs\n"
        "def make(length, name, flag, nothing):\n"
        "    assert (name, flag, nothing) == ('8x8', False, [None])\n"
        "    return counting_envs(2, length=length)\n"
    )
    keywords = "--env-kwargs length=4 name=8x8 flag=false nothing=[None]"
    commands = [
        f"train batches:make --algo a2c --total-steps 40 {keywords} --out a",
        "train batches:make --resume a --total-steps 80",
        "train --config a/config.toml --out b",
        "eval a --env batches:make",
    ]
    for command in commands:
        code, printed, errors = run(command)
        assert code == 0 and "episodes: 10 (all the same)" in printed, errors
    assert "NAME=VALUE" in run("train CartPole-v1 --env-kwargs g")[2]


def test_every_atari_game_has_the_preset():
    pytest.importorskip("ale_py")
    agent = PPO.from_preset("ALE/Breakout-v5", num_envs=1, device="cpu")
    assert (agent.config.clip_range, agent.config.hidden) == (0.1, ())


def test_the_numpy_batch_of_the_examples_has_the_rules_of_its_single_env(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples" / "envs")
    plain, batched = (
        pyacrl.A2C(name, n_steps=120, seed=0).learn(120).buffer
        for name in ("inventory:Inventory", "inventory_batch:InventoryBatch")
    )
    for field in ("observations", "action_masks", "rewards", "truncated", "returns"):
        np.testing.assert_allclose(getattr(batched, field), getattr(plain, field), atol=1e-5)
