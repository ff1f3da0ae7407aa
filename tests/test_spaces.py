"""Every kind of space, with Gymnasium's own flattening as the oracle."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import FlattenObservation
from oracle import NoiseEnv, flat_weights

import pyacrl
from pyacrl import PPO
from pyacrl.arrays import to_numpy
from pyacrl.spaces import split_features

SMALL = {"n_steps": 16, "num_envs": 2, "n_epochs": 1, "hidden": (8,), "seed": 0, "threads": 1}
ARRAYS = [
    Box(-1, 1, ()),
    Box(-1, 1, (2, 1, 3), np.float16),
    Box(-3, 3, (2,), np.int32),
    Box(0, 3, (2,), np.uint8),
    Box(0, 1, (3,), np.bool_),
    Discrete(1),
    MultiBinary(1),
    MultiBinary((2, 3)),
    MultiDiscrete([3]),
    MultiDiscrete([[2, 3], [4, 1]], np.int8, start=[[-1, 0], [5, 2]]),
]
NESTS = [
    Tuple([Discrete(3, start=4), Discrete(2)]),
    Dict([("z", Box(-1, 1, (2, 2), np.float64)), ("a", Tuple([*ARRAYS, Dict(b=Discrete(2))]))]),
    Dict(empty=Box(0, 1, (0,)), level=Box(-5, 5, (1,), np.int8), flags=MultiBinary(2)),
]


@pytest.mark.parametrize("mode", ["SameStep", "NextStep", None])
@pytest.mark.parametrize("space", [*ARRAYS, *NESTS], ids=str)
def test_an_observation_is_learnt_from_as_its_flattened_form_would_be(space, mode, device):
    def train(make):
        envs = SyncVectorEnv([make] * 2, autoreset_mode=mode) if mode else make
        return PPO(envs, device=device, engine="fused", **SMALL).learn(64)

    agent = train(lambda: NoiseEnv(space, Discrete(3)))
    flat = train(lambda: FlattenObservation(NoiseEnv(space, Discrete(3))))
    assert agent.engine == "fused"
    assert torch.equal(flat_weights(agent.policy), flat_weights(flat.policy))
    batch, flat_batch = (each.envs.reset(seed=1)[0] for each in (agent, flat))
    np.testing.assert_array_equal(agent.value(batch), flat.value(flat_batch))
    one = space.sample()
    assert agent.value(one) == flat.value(gymnasium.spaces.flatten(space, one))


@pytest.mark.parametrize("space", ARRAYS, ids=str)
def test_an_env_gets_actions_of_its_own_space(space, engine, device, tmp_path):
    def make():
        return NoiseEnv(NESTS[1], space)  # which checks each action

    agent = PPO(make, engine=engine, device=device, normalize=True, **SMALL).learn(64)
    assert np.isfinite(agent.evaluate(2, deterministic=False).mean)
    agent.save(tmp_path / "agent")
    observation = NESTS[1].sample()
    action = pyacrl.load(tmp_path / "agent", make).predict(observation)
    assert space.contains(np.asarray(action))
    np.testing.assert_array_equal(action, agent.predict(observation), strict=True)


def test_components_are_drawn_independently_with_their_probabilities(any_back_end, engine):
    agent = pyacrl.A2C(
        lambda: NoiseEnv(Discrete(1), MultiDiscrete([2, 3])),
        **{"num_envs": 20, "n_steps": 100, "hidden": (), "learning_rate": 0, "seed": 0},
        device=any_back_end,
        engine=engine,
    )
    first, second = np.array([0.3, 0.7]), np.array([0.5, 0.1, 0.4])
    with torch.no_grad():
        agent.policy.actor[0].weight.zero_()
        agent.policy.actor[0].bias.copy_(torch.tensor(np.log([*first, *(9 * second)])))
    actions = to_numpy(agent.learn(1).buffer.actions).reshape(-1, 2)
    joint, drawn = np.outer(first, second).ravel(), actions @ [3, 1]
    np.testing.assert_allclose(np.bincount(drawn) / len(drawn), joint, atol=0.045)  # 4 errors
    log_probs = to_numpy(agent.buffer.log_probs).ravel()
    np.testing.assert_allclose(log_probs, np.log(joint[drawn]), atol=1e-5)
    assert agent.predict(0).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("observed", "acted", "message"),
    [
        (Text(4), Discrete(2), "observation space .* not Text"),
        (Dict(a=gymnasium.spaces.Sequence(Discrete(2))), Discrete(2), "not Sequence"),
        (Box(0, 1, (0,)), Discrete(2), "observation space"),
        (Discrete(2), Dict(), "action space must have 1 to"),
        (Discrete(2), Tuple([Text(2)]), r"action space .* not Text. Turn action\[0\]"),
        (Discrete(2), Box(0, 1, (0,)), "action space"),
    ],
)
def test_other_spaces_are_refused_by_name(observed, acted, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PPO(lambda: NoiseEnv(observed, acted))


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ((14, 10), r"observations\[2\] is missing"),
        ((14, 11, 0), r"observations\[1\] is outside Discrete\(11\)"),
        (([14, 15], [10, 9], [0, 1, 0]), r"observations\[2\] must have shape \(2,\)"),
    ],
)
def test_a_bad_part_of_an_observation_is_named(observation, message):
    with pytest.raises(ValueError, match=message):
        PPO("Blackjack-v1", **SMALL).predict(observation)


def test_features_split_back_into_their_parts():
    space = Dict(grid=Box(0, 1, (2, 3)), pair=Tuple([Discrete(3), MultiBinary(2)]))
    one = space.sample()
    parts = split_features(space, gymnasium.spaces.flatten(space, one)[None])
    np.testing.assert_array_equal(parts["grid"], [one["grid"]])
    np.testing.assert_array_equal(parts["pair"][0], [np.eye(3)[one["pair"][0]]])
    np.testing.assert_array_equal(parts["pair"][1], [one["pair"][1]])
