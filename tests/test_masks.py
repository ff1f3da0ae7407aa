"""Action masks. NoiseEnv itself checks that no forbidden action reaches it."""

import copy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from oracle import NoiseEnv, distribution_and_values, flat_weights

import pyacrl
from pyacrl import PPO
from pyacrl.arrays import to_numpy
from pyacrl.config import CONFIGS

SMALL = {"n_steps": 32, "hidden": (8,), "seed": 0, "threads": 1}
OBSERVED = Box(-1, 1, (3,))


def masked(space=None):
    return NoiseEnv(OBSERVED, space or MultiDiscrete([3, 4]), masked=True)


class Restyled(gymnasium.Wrapper):
    """Gives the same masks in another form."""

    def __init__(self, style):
        super().__init__(masked())
        self.style = style
        if style == "method":
            self.action_masks = lambda: np.concatenate(self.env.masks).tolist()

    def reset(self, **keywords):
        return self.env.reset(**keywords)[0], self._info(False)

    def step(self, action):
        *outcome, _ = self.env.step(action)
        return *outcome, self._info(outcome[2] or outcome[3])

    def _info(self, has_ended):
        if self.style == "method" or (self.style == "none at the end" and has_ended):
            return {}
        if self.style == "tuple":
            return {"action_mask": tuple(mask.astype(np.int8) for mask in self.env.masks)}
        return {"action_mask": np.concatenate(self.env.masks) & (not has_ended)}


@pytest.mark.parametrize("mode", [*AutoresetMode, None])
@pytest.mark.parametrize("style", ["method", "tuple", "none at the end", "empty at the end"])
def test_every_form_of_mask_gives_the_same_run(style, mode):
    def train(make):
        envs = SyncVectorEnv([make] * 2, autoreset_mode=mode) if mode else make
        agent = PPO(envs, num_envs=2, **SMALL).learn(128)
        return flat_weights(agent.policy).tolist(), agent.evaluate(5).returns.tolist()

    assert train(lambda: Restyled(style)) == train(masked)


@pytest.mark.parametrize("name", CONFIGS)
def test_every_trainer_keeps_to_the_masks(name, engine):
    trainer = getattr(pyacrl, name.upper())
    agent = trainer(masked, num_envs=2, engine=engine, **SMALL)
    before = flat_weights(agent.policy)
    assert not torch.equal(flat_weights(agent.learn(200).policy), before)
    assert 0 < agent.metrics.entropy < 0.8 * np.log(12)
    agent.evaluate(3, deterministic=False)
    taxi = trainer("Taxi-v4", num_envs=2, engine=engine, **SMALL)
    while not taxi.learn(400).metrics.episodes:  # A3C's workers each have envs of their own
        pass
    assert taxi.evaluate(5, deterministic=False).returns.min() >= -200  # an illegal move costs 10
    assert taxi.metrics.episode_return >= -200


@pytest.mark.parametrize("name", ["NPG", "TRPO"])
def test_a_natural_step_measures_the_kl_of_the_masked_distributions(name):
    agent = getattr(pyacrl, name)(masked, num_envs=4, **SMALL)
    old = copy.deepcopy(agent.policy)
    (batch,) = agent.learn(1).minibatches()
    before, after = (
        distribution_and_values(policy, batch.observations, [3, 4], batch.action_masks)[0].parts
        for policy in (old, agent.policy)
    )
    kl = sum(map(torch.distributions.kl_divergence, before, after)).mean().item()
    assert agent.metrics.approx_kl == pytest.approx(kl, rel=1e-3)
    assert 0.002 < kl < 0.015


def test_a_native_rollout_draws_within_gymnasiums_masks(any_back_end, engine):
    agent = PPO(
        "Taxi-v4", num_envs=37, learning_rate=0, device=any_back_end, engine=engine, **SMALL
    )
    stored = {name: to_numpy(x) for name, x in agent.learn(1).buffer._arrays.items()}
    taxi = gymnasium.make("Taxi-v4").unwrapped
    expected = np.array([taxi.action_mask(state) for state in stored["observations"].ravel()]) == 1
    np.testing.assert_array_equal(stored["action_masks"].reshape(-1, 6), expected)
    logits = agent.policy.cpu()(torch.eye(500)[stored["observations"].ravel()])[0].detach()
    log_probs = logits.masked_fill(~torch.tensor(expected), -torch.inf).log_softmax(1).numpy()
    taken = log_probs[np.arange(len(expected)), stored["actions"].ravel()]
    np.testing.assert_allclose(stored["log_probs"].ravel(), taken, atol=1e-5)
    assert agent.metrics.approx_kl == pytest.approx(0, abs=1e-6)


def test_predict_never_goes_without_the_masks():
    taxi, states = gymnasium.make("Taxi-v4").unwrapped, np.arange(500)
    actions = PPO("Taxi-v4", **SMALL).predict(states, deterministic=False)
    assert all(taxi.action_mask(state)[action] for state, action in enumerate(actions))

    agent, observation = PPO(masked, **SMALL), OBSERVED.sample()
    for wanted in ([0, 3], [2, 1]):
        mask = (np.arange(3) == wanted[0], np.arange(4) == wanted[1])
        assert agent.predict(observation, action_masks=mask).tolist() == wanted
        assert agent.predict([observation], False, action_masks=[mask]).tolist() == [wanted]
    for mask, message in [
        (None, "needs action_masks="),
        ([1, 1, 1, 0, 0, 0, 0], "allows no action"),
        ([1, 1], r"shape \(7,\)"),
        ([2] * 7, "only 0 and 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            agent.predict(observation, action_masks=mask)


def test_masks_are_ignored_only_on_request():
    agent = PPO("Taxi-v4", action_masks=False, **SMALL).learn(1)
    assert agent.buffer.rewards.min() == -10

    plain = PPO(lambda: NoiseEnv(OBSERVED, MultiDiscrete([3, 4])), **SMALL)
    plain.evaluate(3, masked)
    plain.envs.envs[0]._info = lambda: {"action_mask": np.ones(7)}
    with pytest.raises(ValueError, match="none at the training env's first reset"):
        plain.learn(1)
    with pytest.raises(ValueError, match="the env gave none"):
        PPO(masked, **SMALL).evaluate(1, lambda: NoiseEnv(OBSERVED, MultiDiscrete([3, 4])))


@pytest.mark.parametrize("is_ready", [False, True])
def test_a_mask_that_allows_nothing_is_named(is_ready):
    def make():
        return masked(Discrete(3))

    agent = PPO(SyncVectorEnv([make] * 2) if is_ready else make, num_envs=2, **SMALL)
    agent.envs.envs[1]._info = lambda: {"action_mask": np.zeros(3, np.int8)}
    with pytest.raises(ValueError, match="mask of env 1 allows no action"):
        agent.learn(1)
