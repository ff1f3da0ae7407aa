"""The classic control envs give Gymnasium's episodes from the seed alone."""

import functools

import gymnasium
import numpy as np
import pytest
from parity import MODES, random_actions, record, reference

import pyacrl

CONTROL = [
    "CartPole-v1",
    "Pendulum-v1",
    "Acrobot-v1",
    "MountainCar-v0",
    "MountainCarContinuous-v0",
]
recorded = functools.cache(record)


def swing(envs, observations, random):
    return np.where(observations[:, 5] > 0, 2, 0)


def rock(envs, observations, random):
    return np.where(observations[:, 1] >= 0, 2, 0)


def rock_continuously(envs, observations, random):
    throttle = random.uniform(0.5, 1.5, (envs.num_envs, 1))
    return np.copysign(throttle, observations[:, 1:]).astype(np.float32)


FINISHERS = {
    "CartPole-v1": random_actions,
    "Acrobot-v1": swing,
    "MountainCar-v0": rock,
    "MountainCarContinuous-v0": rock_continuously,
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("env_id", CONTROL)
def test_episodes_cut_by_a_time_limit(env_id, mode, any_back_end):
    run = recorded(env_id, 11, 40, autoreset_mode=mode, max_episode_steps=17)
    assert run.total(3) > 0
    run.replay(any_back_end)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("env_id", FINISHERS)
def test_episodes_that_terminate(env_id, mode, any_back_end):
    run = recorded(env_id, 5, 150, FINISHERS[env_id], autoreset_mode=mode)
    assert run.total(2) >= 4
    run.replay(any_back_end)


@pytest.mark.parametrize("count", [1, 2, 7, 8, 9, 63, 64, 65, 131])
def test_counts_that_leave_lanes_empty(count, any_back_end):
    run = recorded("CartPole-v1", count, 25, autoreset_mode="SameStep", max_episode_steps=20)
    run.replay(any_back_end)


@pytest.mark.parametrize(
    ("env_id", "keywords", "options"),
    [
        ("CartPole-v1", {"sutton_barto_reward": True}, {"low": -0.2, "high": 0.1}),
        ("Pendulum-v1", {"g": 3.7}, {"x_init": 0.5, "y_init": 7}),
        ("Acrobot-v1", {}, {"low": -1, "high": 1}),
        ("MountainCar-v0", {"goal_velocity": 0.02}, {"low": 0.3, "high": 0.55}),
        ("MountainCarContinuous-v0", {"goal_velocity": 0.02}, {"low": 0.3, "high": 0.55}),
        ("MountainCarContinuous-v0", {}, {"low": -1.2, "high": -1.2}),
    ],
)
def test_keywords_and_reset_options(env_id, keywords, options, device):
    policy = FINISHERS.get(env_id, random_actions)
    record(env_id, 6, 60, policy, options=options, max_episode_steps=40, **keywords).replay(device)


@pytest.mark.parametrize("env_id", CONTROL)
def test_default_time_limit(env_id):
    envs = pyacrl.make_vec(env_id)
    observations, ends = envs.reset(seed=0)[0], []
    for _ in range(gymnasium.spec(env_id).max_episode_steps):
        balance = observations @ [0.1, 0.5, 10, 2] > 0 if env_id == "CartPole-v1" else [0]
        observations, _, terminated, truncated, _ = envs.step(balance)
        ends.append((terminated[0], truncated[0]))
    assert ends.pop() == (False, True) and not np.any(ends)


@pytest.mark.parametrize(
    "seed", [2**32 - 2, 2**64 - 2, 2**127, [5, 5, 0, 2**100], (2**63, 1, 2, 3)], ids=str
)
def test_large_seeds_and_lists_of_seeds(seed, any_back_end):
    record("CartPole-v1", 4, 1, seed=seed).replay(any_back_end)


def test_a_none_in_a_list_of_seeds_continues_that_stream():
    ours, theirs = pyacrl.make_vec("CartPole-v1", 3), reference("CartPole-v1", 3)
    for seed in (7, [None, 1, None], None):
        np.testing.assert_array_equal(ours.reset(seed=seed)[0], theirs.reset(seed=seed)[0])


@pytest.mark.parametrize("env_id", CONTROL)
def test_spaces(env_id):
    ours, theirs = pyacrl.make_vec(env_id, 3), reference(env_id, 3)
    for name in ("observation_space", "action_space"):
        assert getattr(ours, name) == getattr(theirs, name)
        assert getattr(ours, f"single_{name}") == getattr(theirs, f"single_{name}")


@pytest.mark.filterwarnings("ignore:pkg_resources", "ignore::DeprecationWarning")
@pytest.mark.parametrize("env_id", CONTROL)
def test_frames(env_id):
    ours = pyacrl.make_vec(env_id, 2, render_mode="rgb_array")
    theirs = reference(env_id, 2, render_mode="rgb_array")
    actions = random_actions(theirs, None, np.random.default_rng(0))
    for envs in (ours, theirs):
        envs.reset(seed=0)
    assert np.array_equal(ours.render(), theirs.render())
    for envs in (ours, theirs):
        envs.step(actions)
    assert np.array_equal(ours.render(), theirs.render())
    assert ours.metadata["render_fps"] == theirs.metadata["render_fps"]
