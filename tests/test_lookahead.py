"""Envs that step in halves, as they do beside a card, give the run of envs that step together."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from oracle import NoiseEnv, flat_weights
from stable_baselines3.common.atari_wrappers import ClipRewardEnv
from test_infos import EpisodicLifeEnv, ledger

import pyacrl
from pyacrl import arrays
from pyacrl.envs.hosted.halves import Halves
from pyacrl.envs.hosted.workers import choice
from pyacrl.envs.hosted.workers.vector import WorkerEnvs

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
SMALL = {"num_envs": 5, "n_steps": 12, "seed": 0, "threads": 2}
ENVS = {
    "pendulum": lambda: gymnasium.make("Pendulum-v1", max_episode_steps=5),
    "masked": lambda: NoiseEnv(Box(0, 1, (2,)), MultiDiscrete([3, 2]), masked=True),
    "lives": lambda: ClipRewardEnv(EpisodicLifeEnv(ledger())),
}


@pytest.fixture
def apart(device, monkeypatch):
    """Makes the envs' memory another than the buffer's. Gives the halves that were started."""
    started = []

    def note(kind, name):
        start = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *given: (started.append(0), start(*given))[1])

    def part():
        if device == "cpu":
            elsewhere = arrays.Host()
            elsewhere.name = "cpu:0"
            monkeypatch.setattr("pyacrl.envs.batch.EnvBatch.place", elsewhere)
            monkeypatch.setattr("pyacrl.envs.hosted.vector.HOST", elsewhere)
        monkeypatch.setattr(choice.trial, "measure", lambda *_: choice.trial.Cost(1, False))
        note(WorkerEnvs, "start_half")
        note(Halves, "_start")
        return started

    return part


def run(agent, steps):
    infos = []

    def look(_):
        infos.append(agent.trainer.collector.ended_infos())

    agent.learn(steps, look).learn(steps)
    agent.close()
    return flat_weights(agent.policy).tolist(), repr(agent.metrics[:4]), infos


@pytest.mark.parametrize(
    ("name", "env", "settings"),
    [
        *[("PPO", env, {"normalize": True}) for env in ENVS],
        ("A2C", "masked", {"engine": "torch"}),
        ("VPG", "lives", {"n_steps": 64}),
    ],
)
def test_workers_in_halves_give_the_run_in_process(name, env, settings, device, apart):
    kind, settings = getattr(pyacrl, name), SMALL | settings | {"device": device}
    together = run(kind(ENVS[env], vectorization_mode="sync", **settings), 120)
    started = apart()
    assert run(kind(ENVS[env], vectorization_mode="sync", **settings), 120) == together
    assert run(kind(ENVS[env], vectorization_mode="async", **settings), 120) == together
    assert len(started) >= 2 * 48


class Centred(torch.nn.Module):
    """Each env's action depends on the others' observations."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(2, 6)

    def forward(self, observations):
        return self.layer(observations - observations.mean(0)).split([5, 1], 1)


@pytest.mark.parametrize("kind", ["own", "recurrent", "hooked"])
def test_a_network_that_may_not_act_twice_takes_whole_steps(kind, device, apart):
    def train(mode):
        more = {"own": {"policy": Centred()}, "recurrent": {"recurrent": "gru"}}.get(kind, {})
        agent = pyacrl.A2C(ENVS["masked"], vectorization_mode=mode, device=device, **SMALL, **more)
        if kind == "hooked":
            agent.policy.actor.register_forward_hook(lambda _, __, out: out - out.mean(0))
        return run(agent, 60)

    together, started = train("sync"), apart()
    assert train("async") == together and not started


class Fickle(NoiseEnv):
    fault = None

    def step(self, action):
        observation, *rest = super().step(action)
        if self.fault == "raises":
            raise OSError("the simulator is gone")
        return observation * (np.nan if self.fault == "nan" else 1), *rest


@pytest.mark.parametrize("env", [0, 4])
@pytest.mark.parametrize(("fault", "words"), [("raises", "simulator is gone"), ("nan", "observ")])
def test_a_failure_in_either_half_loses_nothing(fault, words, env, device, apart):
    apart()
    agent = pyacrl.A2C(
        lambda: Fickle(Box(0, 1, (2,)), Discrete(2)),
        vectorization_mode="async",
        device=device,
        **SMALL,
    ).learn(60)
    before = flat_weights(agent.policy)
    agent.envs.set_attr("fault", [fault if i == env else None for i in range(5)])
    with pytest.raises((RuntimeError, ValueError), match=f"env {env}.*{words}|{words}.*env {env}"):
        agent.learn(60)
    assert torch.equal(flat_weights(agent.policy), before)
    agent.envs.set_attr("fault", None)
    assert agent.learn(120).num_timesteps == 180
    agent.close()


def test_atari_in_halves_gives_the_same_run(device, apart):
    pytest.importorskip("ale_py")
    games = {"max_num_frames_per_episode": 60, "img_height": 12, "img_width": 12}
    settings = SMALL | {"num_envs": 3, "device": device, "env_kwargs": games, "network": "cnn"}

    def train():
        agent = pyacrl.A2C("ALE/Breakout-v5", **settings).learn(72)
        played = agent.envs.step(np.ones(3, int))
        kept = played[0].copy()
        again = agent.envs.reset(options={"reset_mask": np.array([False, False, True])})
        assert np.array_equal(played[0], kept) and agent.metrics.episodes
        seen = [x.tolist() for x in (*played[:4], again[0], again[1]["env_id"])]
        return seen, flat_weights(agent.learn(36).policy).cpu()

    (seen, weights), started = train(), apart()
    if device == "cuda":  # where it was in halves already, and convolutions' gradients vary
        return
    again = train()
    assert again[0] == seen and torch.equal(again[1], weights) and len(started) >= 2 * 36
