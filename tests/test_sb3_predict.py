"""pyacrl.sb3's greedy `predict` against the policy's own."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.vector.utils import batch_space
from sb3_runs import build, one_torch_thread  # noqa: F401
from test_sb3_spaces import ACTIONS, MIXED, made
from torch import nn

import pyacrl.sb3
from pyacrl.spaces import action_layout

VECTOR = Box(-1, 1, (2,))


def model_of(observed, acted, algorithm="PPO", **options):
    env = made(observed, acted)()
    model, _ = build(pyacrl.sb3, algorithm, env, policy_kwargs=options)
    model.policy.action_net.weight.data *= 200  # so that actions differ, and some are clipped
    return model


def assert_predicts_as_its_policy(model, observation, **masks):
    ours, state = model.predict(observation, "state", deterministic=True, **masks)
    theirs = model.policy.predict(observation, deterministic=True, **masks)[0]
    assert (type(ours), ours.dtype, ours.shape) == (type(theirs), theirs.dtype, theirs.shape)
    assert state == "state"
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("acted", [*ACTIONS, Box(-0.5, 0.5, (2, 2), np.float64)], ids=str)
@pytest.mark.parametrize("observed", [MIXED, *MIXED.values()], ids=["dict", *MIXED])
def test_one_observation_or_a_batch(observed, acted):
    model, random = model_of(observed, acted), np.random.default_rng(0)
    masked = None if isinstance(acted, Box) else model_of(observed, acted, "MaskablePPO")
    for count in (0, 1, 9):
        space = batch_space(observed, count) if count else observed
        space.seed(count)
        assert_predicts_as_its_policy(model, space.sample())
        if masked:
            masks = random.random((count or 1, action_layout(acted).choices)) < 0.5
            assert_predicts_as_its_policy(masked, space.sample(), action_masks=masks.squeeze())


def test_an_image_is_transposed_as_sb3_does():
    image = Box(0, 255, (4, 5, 3), np.uint8, seed=0)
    assert_predicts_as_its_policy(model_of(image, VECTOR, normalize_images=False), image.sample())


def test_it_is_fused_and_leaves_the_policy_as_sb3_does():
    model = model_of(VECTOR, VECTOR).learn(48)
    with torch.profiler.profile() as profile:
        model.predict(np.ones(2), deterministic=True)
    assert "aten::linear" not in {event.name for event in profile.events()}
    assert not model.policy.training


def test_it_follows_every_change():
    model, observation = model_of(VECTOR, Box(-99, 99, (2,))), np.ones(2, np.float32)
    policy = model.policy
    for change in (
        lambda: model.learn(48),
        lambda: policy.action_net.bias.data.add_(1),
        lambda: policy.load_from_vector(0.9 * policy.parameters_to_vector()),
        lambda: policy.mlp_extractor.policy_net.__setitem__(1, nn.ReLU()),
        lambda: policy.action_net.register_forward_hook(lambda _, __, out: -out),
        lambda: setattr(policy, "_predict", lambda *_, **__: torch.ones(1, 2)),
    ):
        model.predict(observation, deterministic=True)
        change()
        assert_predicts_as_its_policy(model, observation)


@pytest.mark.parametrize(
    ("observed", "bad"),
    [
        (VECTOR, np.ones(3)),
        (VECTOR, np.full(2, np.nan)),
        (VECTOR, (np.ones(2), {})),
        (Discrete(2), 5),
    ],
)
def test_bad_input_raises_what_sb3_does(observed, bad):
    model = model_of(observed, Discrete(2), activation_fn=nn.ReLU)
    with pytest.raises((ValueError, RuntimeError)) as theirs:
        model.policy.predict(bad, deterministic=True)
    with pytest.raises(theirs.type) as ours:
        model.predict(bad, deterministic=True)
    assert str(ours.value) == str(theirs.value)
