"""How many copies play changes the time that a score takes, and never the score."""

import multiprocessing

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from pyacrl import A2C, machine
from pyacrl.envs import replay
from pyacrl.envs.hosted.workers import trial
from pyacrl.training import copies, evaluation

SMALL = {"n_steps": 4, "hidden": (8,), "seed": 0, "device": "cpu", "num_envs": 6}
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


class Walk(gymnasium.Env):
    """Its episodes are of very different lengths."""

    observation_space, action_space = Box(-np.inf, np.inf, (2,)), Discrete(3)

    def __init__(self):
        self.day = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left, self.x = int(self.np_random.integers(1, 30)), self.start()
        return np.array([self.x, self.left], np.float32), {}

    def start(self):
        return self.np_random.normal()

    def push(self):
        return self.np_random.normal()

    def step(self, action):
        self.left -= 1
        self.x += action - 1 + self.push()
        observation = np.array([self.x, self.left], np.float32)
        return observation, -abs(self.x), self.left == 0, False, {"x": self.x}


class Calendar(Walk):
    def start(self):
        self.day += 1
        return 10.0 * self.day


class OldStyle(Walk):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            np.random.seed(seed % 2**32)
        return super().reset(seed=seed)

    def push(self):
        return np.random.normal()


def by_hand(agent, env, episodes, seed):
    returns, lengths, ends = np.zeros(episodes), np.zeros(episodes, int), []
    for i in range(episodes):
        (observation, info), is_over = env.reset(seed=seed + i), False
        while not is_over:
            observation, reward, is_over, _, info = env.step(agent.predict(observation))
            returns[i] += reward
            lengths[i] += 1
        ends.append(info["x"])
    return returns, lengths, np.mean(ends)


@pytest.fixture
def played(monkeypatch):
    """Each evaluation's envs and worker processes. Making a copy counts as free."""
    found, run = [], evaluation.run_episodes

    def noting(batch, *rest):
        found.append((batch.num_envs, len(getattr(batch.envs, "processes", ()))))
        return run(batch, *rest)

    monkeypatch.setattr(evaluation, "run_episodes", noting)
    monkeypatch.setattr(copies, "replay", lambda *x: replay.replay(*x)._replace(making=1e-9))
    return found


@pytest.mark.parametrize(
    ("env", "settings", "count"),
    [
        (Walk, {}, 6),
        (Walk, {"vectorization_mode": "async"}, 6),
        (Walk, {"vectorization_mode": "jit"}, 20),
        (Walk, {"engine": "torch"}, 1),
        (OldStyle, {}, 1),
        (Calendar, {}, 1),
        (Calendar, {"vectorization_mode": "async"}, 1),
        (Calendar, {"vectorization_mode": "jit"}, 1),
    ],
)
def test_a_score_is_that_of_one_env_playing_the_episodes_in_turn(env, settings, count, played):
    agent = A2C(env, **SMALL, **settings)
    result = agent.evaluate(20, seed=5)
    returns, lengths, end = by_hand(agent, env(), 20, 5)
    agent.close()
    np.testing.assert_allclose(result.returns, returns, rtol=1e-6)
    np.testing.assert_array_equal(result.lengths, lengths)
    assert result.info["x"] == pytest.approx(end)
    assert played[0][0] == count


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_no_day_is_skipped_under_a_wrapper_that_rescales_rewards(mode):
    def make():
        return gymnasium.wrappers.NormalizeReward(Calendar())

    agent = A2C(make, vectorization_mode=mode, **SMALL)
    found, wanted = agent.evaluate(20, seed=5).returns, by_hand(agent, Calendar(), 20, 5)[0]
    agent.close()
    np.testing.assert_allclose(found, wanted, rtol=1e-6)


def test_an_id_that_trains_in_workers_is_scored_in_workers(monkeypatch, played):
    monkeypatch.setattr(machine, "usable_cores", lambda: 2)
    monkeypatch.setattr(trial, "measure", lambda *_: trial.Cost(1e-3, False))
    monkeypatch.setitem(
        gymnasium.registry, "W-v0", gymnasium.envs.registration.EnvSpec("W-v0", Walk)
    )
    agent = A2C("W-v0", **SMALL)
    result = agent.evaluate(20, seed=5)
    np.testing.assert_allclose(result.returns, by_hand(agent, Walk(), 20, 5)[0], rtol=1e-6)
    agent.close()
    assert played == [(6, 2)]
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_copy_whose_episode_has_ended_takes_no_more_steps(mode, played, tmp_path):
    class Counted(Walk):
        def step(self, action):
            with (tmp_path / "steps").open("a") as file:
                file.write(".")
            return super().step(action)

    agent = A2C(Counted, vectorization_mode=mode, **SMALL)
    agent.evaluate(8)
    (tmp_path / "steps").unlink()
    result = agent.evaluate(20)
    assert len((tmp_path / "steps").read_text()) == result.lengths.sum()
    assert played[-1][0] == 6
    agent.close()


def test_envs_that_are_slow_to_make_get_few_copies(monkeypatch, played):
    monkeypatch.setattr(copies, "replay", lambda *_: replay.Replay(True, False, 2.0, 1e-5))
    A2C(Walk, **SMALL).evaluate(20)
    assert played == [(1, 0)]


def far():
    return gymnasium.wrappers.TimeLimit(Walk(), 99)


def wrapped():
    return gymnasium.wrappers.TransformReward(Walk(), lambda reward: 2 * reward)


@pytest.mark.parametrize(("make", "count"), [(far, 20), (wrapped, 1), ("the user's own", 1)])
def test_a_compiled_agents_eval_env_is_compiled_where_it_can_be(make, count, played):
    own, scores = Walk(), []
    make = make if callable(make) else lambda: own
    agent = A2C(Walk, vectorization_mode="jit", **SMALL)
    note = lambda metrics: scores.append(agent.evaluate(20, make, seed=5))  # noqa: E731
    agent.learn(48, note, eval_every=24, eval_env=make, eval_episodes=20)
    assert [each for each, _ in played] == [count] * 4
    np.testing.assert_allclose(scores[-1].returns, by_hand(agent, make(), 20, 5)[0], rtol=1e-6)
