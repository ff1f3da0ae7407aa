"""A score is the env's own, whatever wrappers do to it for training."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from stable_baselines3.common.monitor import Monitor

import pyacrl
from pyacrl import A2C, PPO

SMALL = {"n_steps": 30, "hidden": (8,), "seed": 0, "threads": 1, "device": "cpu"}
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


class Pays50(gymnasium.Env):
    observation_space, action_space = Box(0, 20, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.float32([self.t]), 50.0, self.t == 20, False, {}


class Lives(gymnasium.Wrapper):
    """Ends an episode every 5 steps, and resets the game only when it is over."""

    is_over = True

    def reset(self, **arguments):
        if self.is_over or arguments.get("seed") is not None:
            self.last = self.env.reset(**arguments)[0]
        return self.last, {}

    def step(self, action):
        self.last, reward, self.is_over, truncated, info = self.env.step(action)
        return self.last, reward, bool(self.last[0] % 5 == 0), truncated, info


def recorded():
    return wrappers.RecordEpisodeStatistics(Pays50())


def scaled(env):
    return wrappers.TransformReward(env, lambda reward: reward / 100)


SINGLE = {
    "normalised": (lambda: wrappers.NormalizeReward(Pays50()), 1000),
    "recorded, normalised": (lambda: wrappers.NormalizeReward(recorded()), 1000),
    "normalised, recorded": (
        lambda: wrappers.RecordEpisodeStatistics(wrappers.NormalizeReward(Pays50())),
        1000,
    ),
    "clipped": (lambda: wrappers.ClipReward(Pays50(), -1, 1), 1000),
    "monitored, scaled": (lambda: scaled(Monitor(Pays50())), 1000),
    "recorded, in lives": (lambda: scaled(Lives(recorded())), 1000),
    "cut short outside": (lambda: wrappers.TimeLimit(wrappers.NormalizeReward(Pays50()), 7), 350),
    "scaled as a part of the task": (lambda: scaled(Pays50()), 10),
}


def assert_scores(agent, expected):
    metrics = agent.learn(240).metrics
    result = agent.evaluate(3)
    agent.close()
    assert metrics.episode_return == pytest.approx(expected)
    assert result.returns == pytest.approx([expected] * 3)
    return metrics


@pytest.mark.parametrize("way", ["sync", "async", *AutoresetMode])
@pytest.mark.parametrize("name", SINGLE)
def test_wrappers_of_each_env(name, way):
    make, expected = SINGLE[name]
    if isinstance(way, str):
        agent = A2C(make, num_envs=2, vectorization_mode=way, **SMALL)
    else:
        agent = A2C(SyncVectorEnv([make] * 2, autoreset_mode=way), **SMALL)
    assert assert_scores(agent, expected).episode_length == (7 if expected == 350 else 20)


@pytest.mark.parametrize("name", ["REINFORCE", "VPG", "A3C", "TRPO", "PPO"])
def test_every_trainer_scores_so_and_learns_from_the_wrapped_rewards(name, engine):
    agent = getattr(pyacrl, name)(SINGLE["clipped"][0], num_envs=2, engine=engine, **SMALL)
    assert_scores(agent, 1000)
    assert name == "A3C" or (agent.buffer.rewards == 1).all()


@pytest.mark.parametrize(
    "wrap", [wrappers.vector.NormalizeReward, lambda envs: wrappers.vector.ClipReward(envs, 0, 1)]
)
def test_wrappers_of_the_batch_and_nothing_left_in_them(wrap):
    envs = wrap(inner := SyncVectorEnv([Pays50] * 2))
    assert_scores(A2C(envs, **SMALL), 1000)
    assert envs.env is inner


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_users_workers_are_scored_by_their_wrappers_or_refused(mode):
    for name in ("recorded, normalised", "normalised", "recorded, in lives"):
        envs = AsyncVectorEnv([SINGLE[name][0]] * 2, autoreset_mode=mode)
        assert_scores(A2C(envs, **SMALL), 1000)
        envs.close()
    envs = AsyncVectorEnv([SINGLE["clipped"][0]], autoreset_mode=mode)
    with pytest.raises(ValueError, match=r"ClipReward hides .* RecordEpisodeStatistics"):
        A2C(envs, **SMALL)
    envs.close()


def always_fire(envs, **settings):
    class Fire(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.value = torch.nn.Parameter(torch.zeros(1))

        def forward(self, frames):
            logits = torch.eye(6)[1].expand(len(frames), 6) * 100
            return logits, self.value.expand(len(frames))

    return A2C(envs, policy=Fire(), n_steps=400, seed=0, device="cpu", **settings)


def fire_for_a_game():
    """Its score is 285 from any start, by ale-py's single env."""
    env, score, is_over = gymnasium.make("ale_py:ALE/SpaceInvaders-v5"), 0, False
    env.reset(seed=0)
    while not is_over:
        _, reward, is_over, *_ = env.step(1)
        score += reward
    return score


@pytest.mark.parametrize(
    "settings",
    [
        None,
        {},
        {"episodic_life": True, "autoreset_mode": "SameStep"},
        {"life_loss_info": True},
        {"wrapped": True, "episodic_life": True},
    ],
)
def test_atari_shows_whole_games_and_trains_on_clipped_rewards(settings):
    pytest.importorskip("ale_py")
    envs = "ALE/SpaceInvaders-v5"
    if settings is not None:
        given = {name: value for name, value in settings.items() if name != "wrapped"}
        envs = gymnasium.make_vec(f"ale_py:{envs}", 1, **given)
        envs = wrappers.vector.RecordEpisodeStatistics(envs) if "wrapped" in settings else envs
    agent = always_fire(envs).learn(400)
    assert agent.buffer.rewards.max() == 1
    assert agent.buffer.terminated.any() == any("life" in name for name in settings or ())
    score = fire_for_a_game()
    assert agent.learn(400).metrics.episode_return == score
    assert agent.evaluate(1, seed=2**31).mean == score


@pytest.mark.filterwarnings("ignore:.*precision lowered", "ignore::DeprecationWarning")
def test_envpools_atari_too():
    pytest.importorskip("ale_py")
    envpool = pytest.importorskip("envpool")
    pool = envpool.make_gymnasium("SpaceInvaders-v5", episodic_life=True, reward_clip=True)
    agent = always_fire(pool).learn(800)
    assert agent.buffer.rewards.max() == 1
    assert agent.metrics.episode_return == agent.evaluate(1).mean == fire_for_a_game()


class Readings(gymnasium.Env):
    """Pays 1 for telling whether a reading near 100 is above it."""

    observation_space, action_space = Box(-np.inf, np.inf, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.reading = self.np_random.normal(100, 1, 1).astype(np.float32)
        return self.reading, {}

    def step(self, action):
        return self.reading, float(action == (self.reading[0] > 100)), True, False, {}


def normalized():
    return wrappers.NormalizeObservation(Readings())


def normalized_batch():
    return wrappers.vector.NormalizeObservation(SyncVectorEnv([Readings] * 2))


@pytest.mark.parametrize("trained_on", [lambda: normalized, normalized_batch])
@pytest.mark.parametrize("other", [normalized, lambda: lambda: normalized(), normalized_batch])
def test_another_env_gets_the_statistics_of_training(trained_on, other):
    agent = PPO(trained_on(), learning_rate=0, n_epochs=1, **SMALL | {"hidden": ()}).learn(600)
    agent.policy.actor[0].weight.data = torch.tensor([[-1.0], [1.0]])
    assert agent.evaluate(100, other()).mean > 0.9
    with pytest.raises(ValueError, match="trained under NormalizeObservation"):
        agent.evaluate(1, Readings)


class Gravity(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("Pendulum-v1"))

    def set_gravity(self, g):
        self.unwrapped.g = g


@pytest.mark.parametrize(
    ("mode", "change"),
    [
        *((mode, lambda envs: envs.set_attr("g", 1.0)) for mode in ("native", "sync", "async")),
        *((mode, lambda envs: envs.call("set_gravity", 1.0)) for mode in ("sync", "async")),
        ("sync", lambda envs: setattr(envs.envs[0].unwrapped, "g", 1.0)),
    ],
)
def test_evaluation_follows_what_was_set_on_the_envs(mode, change):
    where = ["Pendulum-v1", "auto"] if mode == "native" else [Gravity, mode]
    agent = A2C(where[0], vectorization_mode=where[1], **SMALL).learn(1)
    before = agent.evaluate(2).returns
    change(agent.envs)
    expected = agent.learn(0).evaluate(2, lambda: gymnasium.make("Pendulum-v1", g=1.0)).returns
    assert agent.evaluate(2).returns == pytest.approx(expected, 1e-4)
    assert expected != pytest.approx(before, 1e-2)
    with pytest.raises(AttributeError, match="set_attr"):
        agent.envs.g = 2.0
    agent.close()


@pytest.mark.parametrize("mode", ["auto", "sync"])
def test_every_a3c_worker_follows_a_change_in_mid_run(mode):
    agent = pyacrl.A3C("Pendulum-v1", vectorization_mode=mode, num_workers=3, **SMALL)
    seen = []

    def change(_):
        agent.envs.set_attr("g", 1.0)
        seen.append([worker.batch.envs.get_attr("g") for worker in agent.trainer.workers])
        return len(seen) < 2

    agent.learn(10**9, change)
    assert seen[-1] == [(1.0,)] * 3


def test_atari_by_id_starts_anew_if_its_envs_were_played():
    pytest.importorskip("ale_py")
    agent = always_fire("ALE/SpaceInvaders-v5").learn(400)
    for _ in range(200):
        agent.envs.step(np.ones(1, np.int64))
    assert agent.learn(800).metrics[1:3] == (1, fire_for_a_game())
