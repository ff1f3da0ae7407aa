"""Layer norm, a critic of its own, keys that only it sees, deep memories and users' encoders."""

import copy
import pickle

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from oracle import NoiseEnv, flat_weights
from torch import nn

import pyacrl
from pyacrl.networks.recurrent import Recurrence

GRID = Box(0, 255, (7, 7, 3), np.uint8)
SPACE = Dict(a=Discrete(3), b=Box(-1, 1, (2,)), c=Dict(x=Box(-1, 1, (3,))), d=Box(-1, 1, (1,)))
SHORT = {"num_envs": 2, "n_steps": 16, "batch_size": 16, "n_epochs": 1, "seed": 0}


def agent_on(space, **settings):
    return pyacrl.PPO(lambda: NoiseEnv(space, Box(-1, 1, (2,))), **SHORT | settings)


def test_the_critic_takes_a_size_of_its_own():
    policy = agent_on(SPACE, hidden=(8,), critic_hidden=(5, 6), layer_norm=True).policy
    assert [type(each) for each in policy.actor] == [nn.Linear, nn.LayerNorm, nn.Tanh, nn.Linear]
    assert [each.out_features for each in policy.critic[::3]] == [5, 6, 1]


@pytest.mark.parametrize("recurrent", [None, "gru"])
@pytest.mark.parametrize("has_image", [False, True])
def test_only_the_critic_sees_its_keys(has_image, recurrent, tmp_path):
    space = Dict({**SPACE, "c": GRID}) if has_image else copy.deepcopy(SPACE)
    settings = {"critic_only": ("a", "c"), "recurrent": recurrent, "normalize": True}
    agent = agent_on(space, **settings).learn(64)
    space.seed(0)
    whole, other = space.sample(), space.sample()
    seen = {key: whole[key] for key in "bd"}
    action = agent.predict(whole, episode_start=True)
    for same in (other | seen, seen):
        np.testing.assert_array_equal(agent.predict(same, episode_start=True), action)
    assert (agent.predict(whole | {"d": other["d"]}, episode_start=True) != action).all()
    assert agent.value(whole, episode_start=True) != agent.value(other | seen, episode_start=True)
    with pytest.raises(ValueError, match=r"observations\['a'\] is missing"):
        agent.value(seen)

    if has_image == bool(recurrent):
        onnxruntime = pytest.importorskip("onnxruntime")
        pyacrl.export_onnx(agent, tmp_path / "policy.onnx")
        inputs = {f"observation.{key}": value[None] for key, value in seen.items()}
        if recurrent:
            inputs |= {"state": np.zeros((1, 128), "f4"), "episode_start": np.ones(1, bool)}
        found = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(["action"], inputs)
        np.testing.assert_allclose(found[0][0], action, atol=1e-6)


def test_a_recurrent_critic_that_missed_its_keys_gives_no_value():
    agent, whole = agent_on(SPACE, critic_only=("c",), recurrent="lstm"), SPACE.sample()
    agent.predict({key: whole[key] for key in "abd"}, episode_start=True)
    agent.predict(whole)
    with pytest.raises(ValueError, match="memory has missed"):
        agent.value(whole)
    agent.predict(whole, episode_start=True)
    assert np.isfinite(agent.value(whole))


@pytest.mark.parametrize(
    ("space", "settings", "words"),
    [
        (SPACE, {"critic_only": ("bb",)}, "did you mean 'b'"),
        (SPACE, {"critic_only": "b"}, r"a tuple such as \('state',\)"),
        (SPACE, {"critic_only": tuple("abcd")}, "nothing to see"),
        (SPACE["b"], {"critic_only": ("b",)}, "no Dict"),
        (SPACE, {"critic_only": ("b",), "shared": True}, "not shared=True"),
        (SPACE, {"critic_only": ("b",), "shared": True, "recurrent": "gru"}, "not shared=True"),
        (SPACE, {"critic_hidden": (), "shared": True}, "not shared=True"),
        (SPACE, {"recurrent_layers": 2}, "no effect without recurrent"),
        (SPACE, {"critic_only": ("b",), "encoder": nn.Identity()}, "not with critic_only"),
        (SPACE, {"encoder": nn.Identity(), "policy": nn.Identity()}, "not with policy="),
        (SPACE, {"encoder": nn.Flatten(0)}, r"must return \[2, features\], not \(18,\)"),
        (SPACE, {"encoder": nn.Identity}, "must be a torch.nn.Module"),
    ],
)
def test_settings_that_could_not_take_effect_are_refused(space, settings, words):
    with pytest.raises((TypeError, ValueError), match=words):
        agent_on(space, **settings)


def test_a_mingru_follows_its_formula():
    memory = Recurrence(3, 2, "mingru").double()
    random = np.random.default_rng(0)
    inputs, state = random.normal(size=(4, 3)), random.normal(size=2)
    starts = np.array([False, False, True, False])
    found, _ = memory(
        torch.tensor(inputs), torch.tensor(state)[None], torch.tensor(starts)[:, None]
    )
    weight = memory.cell.weight_ih.detach().numpy()
    for x, is_start, output in zip(inputs, starts, found.detach(), strict=True):
        gate = 1 / (1 + np.exp(-weight[:2] @ x))
        state = (1 - gate) * state * (not is_start) + gate * (weight[2:] @ x)
        np.testing.assert_allclose(output, state)


@pytest.mark.parametrize("recurrent", [None, "mingru"])
def test_an_encoder_trains_and_comes_back_from_a_checkpoint(recurrent, tmp_path):
    def encoder():
        return nn.Sequential(nn.Linear(4, 9), nn.BatchNorm1d(9), nn.Mish())

    own = encoder()
    start = flat_weights(own)
    agent = pyacrl.PPO("CartPole-v1", encoder=own, recurrent=recurrent, **SHORT)
    assert own[1].num_batches_tracked == 0
    agent.learn(64).save(tmp_path / "agent")
    assert (flat_weights(own) != start).sum() >= 36

    with pytest.raises(TypeError, match="as encoder="):
        pyacrl.load(tmp_path / "agent")
    loaded = pyacrl.load(tmp_path / "agent", encoder=encoder())
    assert torch.equal(flat_weights(loaded.learn(32).policy), flat_weights(agent.learn(32).policy))


def test_small_grids_keep_their_codes_apart_and_older_weights_keep_their_scale():
    agent, seen = agent_on(GRID), []
    layers = agent.policy.encoder.parts[0].layers
    layers.register_forward_pre_hook(lambda _, inputs: seen.append(float(inputs[0].max())))
    for code in (1, 15, 255):
        agent.predict(np.full(GRID.shape, code, np.uint8))
    np.testing.assert_allclose(seen, [0.5, 7.5, 1], rtol=1e-6)

    state = agent.state_dict()
    del state["policy"]["encoder.parts.0.code_scale"]
    agent.load_state_dict(state)
    agent.predict(np.full(GRID.shape, 3, np.uint8))
    assert seen[-1] == pytest.approx(3 / 255)


def test_a_pickle_of_an_earlier_release_still_runs():
    policy = agent_on(GRID, recurrent="gru").policy
    for module in policy.modules():
        for name in ("actor_columns", "code_scale", "critic_only", "depth"):
            module._buffers.pop(name, None), vars(module).pop(name, None)
    inputs = torch.ones(1, *GRID.shape), torch.zeros(1, 128), torch.ones(1, 1, dtype=torch.bool)
    assert pickle.loads(pickle.dumps(policy))(*inputs)[0].shape == (1, 2)
