"""The numbers in an episode's last info are added up over just the episodes that are counted."""

import math

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit
from stable_baselines3.common.atari_wrappers import ClipRewardEnv
from stable_baselines3.common.env_util import make_vec_env

import pyacrl
from pyacrl.envs.tally import HostedTally, numbers_in
from pyacrl.rollout.collector import Collector
from pyacrl.training.evaluation import EpisodeNoise

SMALL = {"n_steps": 16, "hidden": (8,), "seed": 0, "threads": 2, "device": "cpu"}
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


class Ledger(gymnasium.Env):
    """Its info repeats what a trainer counts by itself, which is then the oracle."""

    def __init__(self):
        self.observation_space, self.action_space = Box(-9, 9, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.paid = 0, 0.0
        return np.zeros(1, np.float32), {"length": -100, "paid": -100.0}

    def step(self, action):
        reward = 2.0 * int(action)
        self.steps += 1
        self.paid += reward
        ends = self.np_random.random() < 0.2
        info = {"length": self.steps, "paid": self.paid, "fell": ends, "never": math.nan}
        if self.steps == 6:
            info["full"] = 3.0
        return np.full(1, self.steps, np.float32), reward, ends, False, info


def ledger():
    return TimeLimit(Ledger(), 6)


class Reusing(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(ledger())
        self.info = {}

    def refill(self, *outcome):
        self.info.clear()
        self.info.update(outcome[-1])
        return *outcome[:-1], self.info

    def reset(self, **arguments):
        return self.refill(*self.env.reset(**arguments))

    def step(self, action):
        return self.refill(*self.env.step(action))


class EpisodicLifeEnv(gymnasium.Wrapper):
    """Each third step costs a life."""

    was_real_done = True

    def reset(self, **arguments):
        return self.env.reset(**arguments) if self.was_real_done else (self.last, {})

    def step(self, action):
        self.last, reward, ends, is_cut, info = self.env.step(action)
        self.was_real_done = ends or is_cut
        return self.last, reward, ends or info["length"] == 3, is_cut, info


class Tensors:
    num_envs, single_observation_space, single_action_space = 5, Box(-9, 9, (1,)), Discrete(2)

    def __init__(self, device="cpu"):
        self.device = device

    def reset(self, *, seed=None):
        self.random = torch.Generator(self.device).manual_seed(seed or 0)
        self.steps, self.paid = torch.zeros((2, 5), device=self.device)
        return self.steps[:, None], {}

    def step(self, actions):
        steps, paid = self.steps + 1, self.paid + 2 * actions
        ends = torch.rand(5, generator=self.random, device=self.device) < 0.2
        cuts = steps == 6
        self.steps, self.paid = steps * ~(ends | cuts), paid * ~(ends | cuts)
        info = {"length": steps.long(), "paid": paid[:, None], "fell": ends, "name": "text"}
        info |= {"full": 3.0, "_full": cuts, "final_obs": steps[:, None]}
        return self.steps[:, None], 2.0 * actions, ends, cuts, info


def vector(mode, make=ledger, kind=SyncVectorEnv):
    return lambda: (kind([make] * 5, autoreset_mode=mode), {})


def made(make, mode):
    return lambda: (make, {"num_envs": 5, "vectorization_mode": mode})


KINDS = {
    "in process": made(ledger, "sync"),
    "one dict": made(Reusing, "sync"),
    "clipped": made(lambda: ClipRewardEnv(RecordEpisodeStatistics(ledger())), "sync"),
    "lives": made(lambda: EpisodicLifeEnv(ledger()), "sync"),
    "workers": made(ledger, "async"),
    "lives in workers": made(lambda: EpisodicLifeEnv(ledger()), "async"),
    "jit": lambda: (compiled().sibling(5), {}),
    **{mode.value: vector(mode) for mode in AutoresetMode},
    **{f"lives, {x.value}": vector(x, lambda: EpisodicLifeEnv(ledger())) for x in AutoresetMode},
    "async": vector(AutoresetMode.SAME_STEP, kind=AsyncVectorEnv),
    "VecEnv": lambda: (make_vec_env(ledger, 5), {}),
    "tensors": lambda: (Tensors(), {}),
}


def compiled(cache=[]):  # noqa: B006
    pytest.importorskip("numba")
    cache += [] if cache else [pyacrl.make_vec(ledger, 1, vectorization_mode="jit")]
    return cache[0]


@pytest.fixture
def rollouts(monkeypatch):
    """Each rollout's totals, beside the kernels' own report of it."""
    found, end = [], Collector.end

    def noting(self):
        end(self)
        found.append((self.ended_infos(), self.buffer.report[1:4].tolist()))

    monkeypatch.setattr(Collector, "end", noting)
    return found


def require_agreement(agent, rollouts):
    agent.learn(400)
    result = agent.evaluate(7, deterministic=False)
    agent.learn(200)
    for totals, (episodes, paid, length) in rollouts:
        assert totals.keys() - {"full"} == {"length", "paid", "fell"}
        assert totals["length"] == (length, episodes) and totals["paid"] == (paid, episodes)
    full = [totals["full"] for totals, _ in rollouts if "full" in totals]
    assert {total / count for total, count in full} == {3}
    assert sum(count for _, count in full) < sum(report[0] for _, report in rollouts)
    assert result.info["length"] == result.lengths.mean() and result.info["paid"] == result.mean
    assert ("full" in result.info) == (6 in result.lengths)


@pytest.mark.parametrize("name", ["A2C", "VPG"])
@pytest.mark.parametrize("kind", KINDS)
def test_infos_are_of_the_episodes_that_were_counted(kind, name, rollouts):
    env, settings = KINDS[kind]()
    agent = getattr(pyacrl, name)(
        env, **settings, **SMALL | {"n_steps": 16 if name == "A2C" else 64}
    )
    require_agreement(agent, rollouts)
    agent.close()
    agent.envs.close()


@pytest.mark.parametrize("name", ["A2C", "VPG"])
def test_infos_of_tensor_envs_on_any_device(name, device, rollouts):
    agent = getattr(pyacrl, name)(Tensors(device), **SMALL | {"device": device})
    require_agreement(agent, rollouts)


def test_infos_of_compiled_envs_under_any_engine(engine, device, rollouts):
    agent = pyacrl.PPO(compiled().sibling(5), engine=engine, **SMALL | {"device": device})
    require_agreement(agent, rollouts)


@pytest.mark.parametrize("name", ["A2C", "VPG"])
def test_a_table_reports_what_gymnasium_s_env_does(name, any_back_end, rollouts):
    settings = SMALL | {"num_envs": 5, "device": any_back_end, "env_kwargs": {"success_rate": 0.6}}
    found = []
    for mode in ("auto", "sync"):
        agent = getattr(pyacrl, name)("FrozenLake-v1", vectorization_mode=mode, **settings).learn(1)
        found.append([*rollouts.pop()[0]["prob"], agent.evaluate(9).info["prob"]])
    assert found[0] == pytest.approx(found[1]) and 0.2 < found[0][0] / found[0][1] < 0.6


def test_envpool_gives_the_envs_own_numbers_alone(rollouts):
    envpool = pytest.importorskip("envpool")
    pool = envpool.make_gymnasium("Hopper-v4", num_envs=2, max_episode_steps=5)
    pyacrl.A2C(pool, **SMALL).learn(32)
    [(totals, report)] = rollouts
    assert totals["x_position"][1] == report[0] > 0 and not totals.keys() & {"env_id", "players"}


def test_what_counts_as_a_number():
    numbers = {"a": True, "b": np.int8(3), "c": np.array([2.5]), "d": torch.tensor(4), 7: math.inf}
    others = {"text": "1", "none": None, "row": np.ones(2), "nan": math.nan, "z": 1j}
    plumbing = {"episode": {"r": 1, "l": 1, "t": 1}, "TimeLimit.truncated": False, "action_mask": 1}
    info = numbers | others | plumbing | {"costs": {"fuel": 2, "by": {"day": 1}}}
    expected = {"a": 1, "b": 3, "c": 2.5, "d": 4, "7": math.inf, "costs/fuel": 2, "costs/by/day": 1}
    assert numbers_in(info) == expected
    assert numbers_in({"episode": 4, "x": 1, "_x": 2}) == {"episode": 4, "x": 1, "_x": 2}


def test_a_batched_info_gives_what_each_envs_own_would():
    random, envs = np.random.default_rng(0), SyncVectorEnv([Ledger] * 4)
    for _ in range(50):
        whole, each, batched = HostedTally(4), HostedTally(4), {}
        ended = random.random(4) < 0.6
        for env in range(4):
            value = float(random.choice([1, 2, math.nan]))
            options = {"a": value, "b": {"c": value > 1}, "d": np.full(1, value), "e": np.ones(4)}
            options |= {"f": "text", "episode": {"r": 1, "l": 1, "t": 1}}
            info = {key: x for key, x in options.items() if random.random() < 0.6}
            batched = envs._add_info(batched, info, env)
            each.add(env, numbers_in(info) if ended[env] else {})
        whole.add_batch(batched, ended, pyacrl.arrays.HOST)
        assert whole.take() == each.take()


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_a_sampled_evaluation_is_the_same_on_any_number_of_envs(env):
    def make():
        return gymnasium.make(env, max_episode_steps=30)

    results = []
    for mode in ("sync", "async"):
        agent = pyacrl.A2C(make, num_envs=3, vectorization_mode=mode, **SMALL)
        results.append(agent.evaluate(7, deterministic=False).returns)
        agent.close()
    assert np.array_equal(*results) and len(set(results[0])) > 3


def test_the_noise_of_episodes_has_the_right_laws():
    noise = EpisodeNoise(2**64 - 5, 20_000)
    normal = np.hstack([noise.standard_normal((20_000, 2)) for _ in range(2)])
    assert abs(np.cov(normal.T) - np.eye(4)).max() < 0.05 and abs(normal.mean()) < 0.02
    assert abs(np.corrcoef(normal[1:, 0], normal[:-1, 0])[0, 1]) < 0.03
    chosen = (np.log([0.2, 0.3, 0.5]) + noise.gumbel((20_000, 3))).argmax(1)
    assert np.bincount(chosen) / 20_000 == pytest.approx([0.2, 0.3, 0.5], abs=0.015)
