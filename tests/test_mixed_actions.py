"""Dict and Tuple action spaces, with discrete and continuous parts together."""

import copy
import functools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import SyncVectorEnv
from oracle import NoiseEnv, distribution_and_values, flat_weights
from test_engines import assert_each_gradient_matches, assert_matches_reference, random_agent
from torch import nn

import pyacrl

SPACES = [
    Dict(gear=Discrete(3, start=-1), throttle=Box(-1, 1, (2,))),
    Tuple([Box(16, 30, (1,)), MultiDiscrete([2, 4], start=[5, 0]), Box(-1, 1, (2, 2), np.float64)]),
    Dict(a=Tuple([MultiBinary(3), Box(0, 9, (1,), np.int32)]), b=Dict(c=Discrete(5))),
    Tuple([Discrete(4), MultiBinary(2)]),
    Tuple([Discrete(4)]),
    Dict(x=Box(-1, 1, (3,)), y=Box(100, 200, (1,))),
]


@pytest.mark.parametrize("case", range(300, 312))
def test_updates_match_autograd(case, any_back_end):
    def adjust(pick, settings, observations, _):
        if case % 4 == 1:
            settings |= {"recurrent": "gru", "recurrent_size": 9, "sequence_length": 5}
        return observations, SPACES[case % 5 if case > 300 else 0]

    def draw(engine):
        return random_agent(case, any_back_end, engine, None, case % 2 == 0, adjust)

    for engine in ("fused", "torch") if case < 303 else ("fused",):
        assert_matches_reference(draw(engine), iterations=2)
    assert_each_gradient_matches(draw("fused"))


def test_actions_are_drawn_as_the_module_says(any_back_end, engine):
    settings = {"num_envs": 20, "n_steps": 100, "learning_rate": 0, "hidden": (), "seed": 0}
    make = functools.partial(NoiseEnv, Box(-1, 1, (1,)), SPACES[0])
    agent = pyacrl.A2C(make, engine=engine, device=any_back_end, log_std_init=-1, **settings)
    with torch.no_grad():
        agent.policy.actor[0].weight.zero_()
        agent.policy.actor[0].bias.copy_(torch.tensor([*np.log([0.2, 0.7, 0.1]), 0.5, -2]))
    batch = next(agent.learn(1).minibatches()).to("cpu")
    predicted = agent.predict(np.zeros((2000, 1)), deterministic=False)
    for gears, throttle in [
        (batch.actions[:, 0].long(), batch.actions[:, 1]),
        (predicted["gear"] + 1, predicted["throttle"][:, 0]),
    ]:
        np.testing.assert_allclose(np.bincount(gears) / 2000, [0.2, 0.7, 0.1], atol=0.04)
        np.testing.assert_allclose(
            np.percentile(throttle, [16, 50]), [0.5 - np.exp(-1), 0.5], atol=0.05
        )
    policy = copy.deepcopy(agent.policy).cpu()
    distribution = distribution_and_values(policy, batch.observations, [3])[0]
    torch.testing.assert_close(distribution.log_prob(batch.actions).detach(), batch.log_probs)


class Thermostat(gymnasium.Env):
    """Pays for the mode that the observation names, and for a temperature near 25.

    The mask is in the action's nesting, and forbids a mode that would pay more.
    """

    observation_space = Discrete(2)
    action_space = Dict(heat=Box(16, 30, (1,)), mode=Discrete(3, start=1))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wanted = int(self.np_random.integers(2))
        return self.wanted, {"action_mask": {"mode": np.int8([1, 1, 0])}}

    def step(self, action):
        assert action in self.action_space and action["mode"] != 3
        reward = float(action["mode"] == self.wanted + 1) - abs(float(action["heat"][0]) - 25) / 7
        return self.wanted, reward, True, False, {"action_mask": {"mode": np.int8([1, 1, 0])}}


@pytest.mark.parametrize("algorithm", ["PPO", "TRPO", "REINFORCE"])
def test_both_parts_are_learnt_and_saved(algorithm, tmp_path):
    settings = {"num_envs": 8, "n_steps": 32, "seed": 0, "hidden": (16,), "learning_rate": 0.01}
    agent = getattr(pyacrl, algorithm)(Thermostat, **settings).learn(12_000)
    assert agent.engine == "fused" and agent.evaluate(20).mean > 0.85
    agent.save(tmp_path / "agent")
    for each in (
        pyacrl.load(tmp_path / "agent", Thermostat),
        pyacrl.load_policy(tmp_path / "agent"),
    ):
        action = each.predict(1, action_masks={"mode": [1, 1, 0]})
        assert action in Thermostat.action_space and action["mode"] == 2
        assert action["heat"] == agent.predict(1, action_masks=[1, 1, 0])["heat"]
        assert each.predict(1, action_masks={"mode": [0, 0, 1], "heat": None})["mode"] == 3
    with pytest.raises(ValueError, match="the key 'mood'"):
        agent.predict(1, action_masks={"mood": [1, 1, 0]})


def test_every_way_of_stepping_gives_the_same_run():
    from stable_baselines3.common.vec_env import DummyVecEnv

    def train(env, **settings):
        agent = pyacrl.A2C(env, seed=0, **settings).learn(200)
        agent.close()
        return flat_weights(agent.policy)

    expected = train(Thermostat, num_envs=4)
    assert torch.equal(train(Thermostat, num_envs=4, vectorization_mode="async"), expected)
    assert torch.equal(train(SyncVectorEnv([Thermostat] * 4, autoreset_mode="SameStep")), expected)
    assert torch.equal(train(DummyVecEnv([Thermostat] * 4)), expected)
    assert torch.equal(train(Thermostat, num_envs=4, vectorization_mode="jit"), expected)


def test_an_own_module_returns_logits_means_and_spreads():
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.heads, self.log_std = nn.Linear(2, 5), nn.Parameter(torch.zeros(1))

        def forward(self, observations):
            logits, means, values = self.heads(observations).split([3, 1, 1], 1)
            return logits, 23 + means, self.log_std, values

    agent = pyacrl.A2C(Thermostat, policy=Own(), num_envs=8, learning_rate=0.03, seed=0)
    assert agent.learn(8000).evaluate(20).mean > 0.85


@pytest.mark.parametrize("space", SPACES[1:3])
def test_an_exported_model_has_an_output_for_each_part(space, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    agent = pyacrl.A2C(lambda: NoiseEnv(Box(-1, 1, (3,)), space), seed=0)
    with torch.no_grad():
        agent.policy.actor[-1].weight.mul_(200)
    pyacrl.export_onnx(agent, tmp_path / "policy.onnx")
    observations = np.random.default_rng(0).uniform(-1, 1, (50, 3)).astype(np.float32)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    expected = agent.predict(observations)
    outputs = session.run(None, {"observation": observations})
    assert len(outputs) == 3
    for output, found in zip(session.get_outputs(), outputs, strict=True):
        keys = [int(key) if key.isdigit() else key for key in output.name.split(".")[1:]]
        own = functools.reduce(lambda nested, key: nested[key], keys, expected)
        assert found.dtype == own.dtype
        np.testing.assert_allclose(found, own, atol=1e-4)
