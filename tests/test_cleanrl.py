"""pyacrl.cleanrl against Gymnasium's own wrappers, the docs' call of gae, and the example."""

import importlib.util
import re
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import pyacrl
from pyacrl.cleanrl import Envs, make_envs

ROOT = Path(__file__).parent.parent


def wrapped_one_by_one(env_id, normalize):
    def make():
        env = wrappers.RecordEpisodeStatistics(gymnasium.make(env_id, max_episode_steps=17))
        if isinstance(env.action_space, gymnasium.spaces.Box):
            env = wrappers.ClipAction(env)
        if normalize:
            env = wrappers.NormalizeObservation(env)
            env = wrappers.TransformObservation(env, lambda x: x.clip(-10, 10), None)
            env = wrappers.ClipReward(wrappers.NormalizeReward(env, 0.9), -10, 10)
        return env

    return SyncVectorEnv([make] * 3, autoreset_mode=AutoresetMode.SAME_STEP)


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize(
    ("env_id", "normalize"),
    [
        ("CartPole-v1", False),
        ("CartPole-v1", True),
        ("CartPole-v0", True),  # not native
        ("Taxi-v4", False),
        ("Pendulum-v1", True),
        ("MountainCarContinuous-v0", False),  # its reward sees whether the action was clipped
    ],
)
def test_steps_are_those_of_the_scripts_wrappers(env_id, normalize):
    ours = make_envs(env_id, 3, normalize=normalize, gamma=0.9, max_episode_steps=17)
    theirs = wrapped_one_by_one(env_id, normalize)

    def close(mine, expected):
        np.testing.assert_allclose(mine, expected, rtol=2e-3, atol=2e-4)

    close(ours.reset(seed=1)[0], theirs.reset(seed=1)[0])
    theirs.action_space.seed(0)
    episodes = 0
    for _ in range(60):
        actions = theirs.action_space.sample()
        (*arrays, info), (*expected_arrays, expected) = ours.step(actions), theirs.step(actions)
        for mine, wanted in zip(arrays, expected_arrays, strict=True):
            assert mine.dtype == wanted.dtype
            close(mine * 1.0, wanted * 1.0)
        assert ("final_info" in info) == ("final_info" in expected)
        for env, final in enumerate(info.get("final_info", ())):
            assert (final is not None) == expected["_final_info"][env]
            if final:
                episodes += 1
                assert final.keys() == {key for key in expected["final_info"] if key[0] != "_"}
                for key in "rl":
                    close(final["episode"][key], [expected["final_info"]["episode"][key][env]])
                close(info["final_observation"][env], expected["final_obs"][env])
    assert episodes >= 9


def test_another_autoreset_mode_is_refused():
    with pytest.raises(ValueError, match="SAME_STEP"):
        Envs(pyacrl.make_vec("CartPole-v1", 2))


def test_the_call_in_the_docs_replaces_the_scripts_loop(device):
    generator = torch.Generator().manual_seed(0)
    rewards, values, draws = torch.randn(3, 9, 4, generator=generator).to(device)
    dones, next_done = (draws > 0.5).float(), torch.tensor([0.0, 1, 0, 1], device=device)
    next_value = torch.randn(1, 4, generator=generator).to(device)
    args = SimpleNamespace(gamma=0.9, gae_lambda=0.8)
    scope = locals() | {"torch": torch, "pyacrl": pyacrl}
    blocks = re.findall(r"```py\n(.*?)```", (ROOT / "docs/cleanrl.md").read_text(), re.S)
    exec(next(block for block in blocks if "torch.cat" in block), scope)

    # dones[t] says that observation t opens an episode, so nothing before t looks past it.
    opens, worth = torch.vstack([dones, next_done]), torch.vstack([values, next_value])
    errors = rewards + 0.9 * worth[1:] * (1 - opens[1:]) - values
    for t in range(9):
        reach = torch.vstack([torch.ones_like(next_done), 0.72 * (1 - opens[t + 1 : 9])]).cumprod(0)
        torch.testing.assert_close(scope["advantages"][t], (reach * errors[t:]).sum(0))
    torch.testing.assert_close(scope["returns"], scope["advantages"] + values)


@pytest.fixture
def example():
    spec = importlib.util.spec_from_file_location("example", ROOT / "examples/cleanrl_style_ppo.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield module
    torch.set_num_threads(threads)


def test_the_example_learns(example):
    args = example.Args(total_timesteps=40_000, num_envs=16, num_steps=64, learning_rate=2e-3)
    assert np.mean(example.train(args)[1]) > 80  # a random policy gets 22


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "Taxi-v4"])
def test_the_example_takes_other_spaces_and_time_limits(example, env_id):
    agent, returns = example.train(example.Args(env_id, total_timesteps=1024))
    assert len(returns) >= 4 and all(p.isfinite().all() for p in agent.parameters())
