"""Convolutions, memory, and modules of the user's own."""

import copy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from oracle import NoiseEnv, distribution_and_values, flat_weights, relative_error
from torch import nn

import pyacrl
from pyacrl import A2C, PPO
from pyacrl.arrays import to_numpy
from pyacrl.config import CONFIGS
from pyacrl.networks.recurrent import Recurrence

SMALL = {"n_steps": 8, "hidden": (8,), "seed": 0, "threads": 1}
VECTOR = Box(-1, 1, (3,))


def pixels(*shape):
    return Box(0, 255, shape, np.uint8)


@pytest.mark.parametrize(
    ("shape", "as_channels_first"),
    [
        ((9, 7), lambda x: x[None]),
        ((2, 9, 7), lambda x: x),
        ((40, 37, 3), lambda x: x.permute(2, 0, 1)),
        ((2, 6, 7, 3), lambda x: torch.cat([frame.permute(2, 0, 1) for frame in x])),
    ],
)
def test_an_image_is_stored_as_bytes_and_convolved_the_right_way_up(shape, as_channels_first):
    agent = PPO(lambda: NoiseEnv(pixels(*shape), Discrete(2)), n_epochs=1, **SMALL)
    first = next(layer for layer in agent.policy.modules() if isinstance(layer, nn.Conv2d))
    seen = []
    first.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].cpu()))
    stored = to_numpy(agent.learn(1).buffer.observations)
    assert stored.dtype == np.uint8
    torch.testing.assert_close(seen[0][0], as_channels_first(torch.tensor(stored[0, 0]) / 255))


@pytest.mark.parametrize(
    ("space", "network", "convolutions"),
    [
        (pixels(128), "auto", 0),
        (pixels(2, 9), "auto", 0),
        (pixels(8, 8, 3), "mlp", 0),
        (Box(0, 1, (2, 3, 3)), "auto", 0),
        (Box(0, 1, (2, 3, 3)), "cnn", 2),
        (Dict(eye=pixels(36, 36), map=pixels(5, 5), speed=VECTOR, gear=Discrete(3)), "auto", 5),
    ],
)
def test_which_observations_get_convolutions(space, network, convolutions, device):
    settings = {"network": network, "activation": "relu", "device": device}
    agent = A2C(lambda: NoiseEnv(space, VECTOR), **settings, **SMALL)
    assert sum(isinstance(each, nn.Conv2d) for each in agent.policy.modules()) == convolutions
    before = copy.deepcopy([*agent.policy.parameters()])
    assert not any(map(torch.equal, before, agent.learn(1).policy.parameters()))


class Dot(gymnasium.Env):
    """Pays for naming the half of the picture in which a dot lies."""

    observation_space, action_space = pixels(6, 6, 3), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.image = self.np_random.integers(60, size=(6, 6, 3), dtype=np.uint8)
        row, self.column = self.np_random.integers(6, size=2)
        self.image[row, self.column] = 255
        return self.image, {}

    def step(self, action):
        return self.image, float(action == self.column // 3), True, False, {}


def test_convolutions_learn(device):
    agent = PPO(Dot, num_envs=8, n_steps=16, n_epochs=4, seed=0, threads=1, device=device)
    assert agent.learn(2500).evaluate(100).mean > 0.9


@pytest.mark.parametrize("name", CONFIGS)
def test_every_trainer_takes_images_and_brings_them_back_from_a_checkpoint(name, tmp_path):
    agent = getattr(pyacrl, name.upper())(Dot, **SMALL)
    before = flat_weights(agent.policy)
    agent.learn(32).save(tmp_path / "agent")
    assert not torch.equal(flat_weights(agent.policy), before)
    loaded = pyacrl.load(tmp_path / "agent", Dot)
    assert torch.equal(flat_weights(loaded.policy), flat_weights(agent.policy))


@pytest.mark.parametrize(("kind", "layer"), [("lstm", nn.LSTM), ("gru", nn.GRU)])
def test_a_recurrence_is_torchs_own_layer_run_on_each_episode_alone(kind, layer):
    torch.manual_seed(0)
    recurrence, reference = Recurrence(3, 5, kind), layer(3, 5)
    recurrence.cell.load_state_dict({k[:-3]: v for k, v in reference.state_dict().items()})
    inputs, starts = torch.randn(7, 2, 3), torch.zeros(7, 2, dtype=torch.bool)
    starts[0], starts[4, 1] = True, True
    outputs, _ = recurrence(inputs.flatten(0, 1), torch.randn(2, recurrence.state_size), starts)
    episodes = [reference(x)[0] for x in (inputs[:, 0], inputs[:4, 1], inputs[4:, 1])]
    torch.testing.assert_close(
        outputs.view(7, 2, 5).transpose(0, 1).flatten(0, 1), torch.cat(episodes)
    )


class Diary(gymnasium.Wrapper):
    """Keeps each episode's observations, the last one too."""

    def __init__(self, acted):
        super().__init__(NoiseEnv(VECTOR, acted, masked=isinstance(acted, Discrete)))
        self.steps = []

    def reset(self, **keywords):
        observation, info = self.env.reset(**keywords)
        self.episode = [observation]
        return observation, info

    def step(self, action):
        observation, *rest = self.env.step(action)
        self.episode = [*self.episode, observation]
        self.steps.append(self.episode)
        return observation, *rest


def replay(policy, observations, cut=0):
    """The outputs for the last of an episode's observations. No gradient passes step `cut`."""
    state, never = (
        torch.zeros(1, policy.recurrent_state_size).double(),
        torch.zeros(1, 1, dtype=torch.bool),
    )
    for t, observation in enumerate(torch.tensor(np.array(observations)).double()):
        *outputs, state = policy(observation[None], state.detach() if t == cut else state, never)
    return outputs


@pytest.mark.parametrize(
    ("mode", "kind", "acted", "length", "shared"),
    [
        (AutoresetMode.SAME_STEP, "lstm", Discrete(4), 4, False),
        (AutoresetMode.NEXT_STEP, "gru", Discrete(4), 5, True),
        (AutoresetMode.NEXT_STEP, "lstm", Box(-9, 9, (2,)), 32, True),
        (AutoresetMode.DISABLED, "gru", Box(-9, 9, (2,)), 5, False),
    ],
)
def test_a_recurrent_rollout_and_its_gradient_match_whole_episodes_replayed(
    mode, kind, acted, length, shared, device
):
    envs = SyncVectorEnv([lambda: Diary(acted)] * 3, autoreset_mode=mode)
    settings = {"recurrent": kind, "recurrent_size": 6, "sequence_length": length, "n_steps": 12}
    settings |= {"learning_rate": 0, "ent_coef": 0.1, "shared": shared, "device": device}
    agent = A2C(envs, **SMALL | settings).learn(1)
    for env in envs.envs:
        env.steps.clear()
    stored = {name: torch.as_tensor(x).cpu() for name, x in agent.learn(1).buffer._arrays.items()}
    policy, terms = copy.deepcopy(agent.policy).cpu().double(), []
    assert stored["truncated"].any() and stored["terminated"].any()

    for i, env in enumerate(envs.envs):
        for t, episode in zip(np.flatnonzero(stored["valid"][:, i]), env.steps, strict=True):
            step = {name: x[t, i] for name, x in stored.items() if x.shape[:2] == (12, 3)}
            outputs = replay(policy, episode[:-1], cut=len(episode) - 2 - t % length)
            masks = step["action_masks"][None] if "action_masks" in step else None
            distribution, value = distribution_and_values(
                lambda x: x, outputs, [4][: masks is not None], masks
            )
            log_prob = distribution.log_prob(step["actions"][None])
            found = {"log_probs": log_prob, "values": value}
            if step["truncated"]:
                found["final_values"] = replay(policy, episode)[-1]
            for name, expected in found.items():
                assert step[name].item() == pytest.approx(expected.item(), abs=1e-5), name
            error, entropy = (value - step["returns"]).square(), distribution.entropy()
            terms.append(-log_prob * step["advantages"] + 0.5 * error - 0.1 * entropy)
        if t == 11 and not (step["terminated"] or step["truncated"]):
            expected = replay(policy, episode)[-1].item()
            assert stored["last_values"][i].item() == pytest.approx(expected, abs=1e-5)

    gradient = torch.autograd.grad(torch.cat(terms).mean(), list(policy.parameters()))
    assert (
        relative_error(agent.optimizer.gradient, torch.cat([g.flatten() for g in gradient])) < 1e-4
    )


@pytest.mark.parametrize("n_steps", [12, 14])
def test_recurrent_minibatches_hold_every_sample_once_in_a_fresh_order(n_steps, any_back_end):
    settings = {"n_steps": n_steps, "sequence_length": 4, "batch_size": 9, "learning_rate": 0}
    agent = PPO(
        "Taxi-v4", num_envs=5, recurrent="gru", n_epochs=1, device=any_back_end, **SMALL | settings
    )
    assert agent.learn(2 * 5 * n_steps).metrics.approx_kl == pytest.approx(0, abs=1e-6)
    first, second = ([x for b in agent.minibatches(9) for x in b.returns.tolist()] for _ in "12")
    assert first != second
    assert sorted(first) == sorted(second) == sorted(agent.buffer.returns.ravel().tolist())


def test_predict_carries_the_state_and_evaluate_has_its_own(device, tmp_path):
    PPO("Pendulum-v1", recurrent="lstm", **SMALL).learn(16).save(tmp_path / "agent")
    agent = pyacrl.load(tmp_path / "agent", device=device)
    policy = copy.deepcopy(agent.policy).cpu().double().requires_grad_(False)
    observations = np.random.default_rng(0).normal(size=(5, 2, 3))
    for t, batch in enumerate(observations):
        starts = [False, t == 3]
        values, actions = (
            agent.value(batch, episode_start=starts),
            agent.predict(batch, episode_start=starts),
        )
        for i, first in enumerate([0, 3 * (t >= 3)]):
            mean, _, value = replay(policy, observations[first : t + 1, i])
            np.testing.assert_allclose(
                [*actions[i], values[i]], [mean.item(), value.item()], atol=1e-6
            )
        short = pyacrl.make_vec("Pendulum-v1", 1, max_episode_steps=4)
        one_by_one = agent.evaluate(3, short).returns
    np.testing.assert_allclose(agent.evaluate(3, short.sibling(3)).returns, one_by_one, rtol=1e-6)
    with pytest.raises(ValueError, match="episode_start=True"):
        agent.predict(observations[0, 0])
    assert agent.predict(observations[0, 0], episode_start=True).shape == (1,)


@pytest.mark.parametrize("name", sorted(set(CONFIGS) - {"ppo", "a2c"}))
def test_other_trainers_refuse_a_memory_by_name(name):
    policy = PPO("CartPole-v1", recurrent="gru").policy
    for settings in ({"recurrent": "lstm"}, {"policy": policy}):
        with pytest.raises(ValueError, match=f"{name.upper()} cannot train a recurrent policy"):
            getattr(pyacrl, name.upper())("CartPole-v1", **settings)


class Bits(nn.Module):
    """One logit a bit. It notes the mode of each call."""

    def __init__(self):
        super().__init__()
        self.layer, self.modes = nn.Linear(3, 3), set()

    def forward(self, observations):
        self.modes.add((self.training, torch.is_grad_enabled()))
        return self.layer(observations).split(2, dim=1)


def test_an_own_module_acts_in_eval_mode_and_learns_in_train_mode():
    policy = Bits()
    agent = PPO(
        lambda: NoiseEnv(VECTOR, MultiBinary(2)), policy=policy, n_steps=8, learning_rate=0
    ).learn(16)
    agent.evaluate(1)
    assert policy.modes == {(False, False), (True, True)}
    (batch,) = agent.minibatches()
    bits = torch.distributions.Bernoulli(logits=policy(batch.observations)[0])
    torch.testing.assert_close(batch.log_probs, bits.log_prob(batch.actions.float()).sum(1))


@pytest.mark.parametrize(
    ("observed", "settings"),
    [
        (Box(0, 1, ()), {}),
        (Box(0, 1, (2, 3)), {"engine": "torch"}),
        (Dict(a=Discrete(3), b=Box(0, 1, (2,))), {"recurrent": "gru"}),
        (Box(0, 255, (6, 6, 3), np.uint8), {}),
    ],
)
def test_an_empty_batch_gives_empty_answers(observed, settings):
    agent = PPO(lambda: NoiseEnv(observed, Discrete(2)), n_steps=4, **settings)
    nothing = gymnasium.vector.utils.create_empty_array(observed, 0)
    assert agent.predict(nothing).shape == agent.value(nothing).shape == (0,)
