"""Memories, layer norm, the smooth activations and a critic's own keys on the fused engine."""

import copy

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from oracle import flat_weights
from test_engines import assert_each_gradient_matches, assert_matches_reference, random_agent
from torch import nn

import pyacrl
from pyacrl.arrays import to_numpy
from pyacrl.training import fusion, placement

CELLS = ["lstm", "gru", "mingru"]
ACTIVATIONS = ["elu", "silu", "gelu", "tanh", "relu"]


def with_layers(case, has_memory):
    def adjust(pick, settings, observations, actions):
        settings |= {"activation": ACTIVATIONS[case % 5], "layer_norm": case // 2 % 3 == 0}
        if settings["layer_norm"]:  # that of two values is little but rounding
            settings["hidden"] = tuple(max(width, 5) for width in settings["hidden"])
        if has_memory:
            settings |= {
                "recurrent": CELLS[case // 2 % 3 if case % 4 else case // 4 % 3],
                "recurrent_size": (size := pick(1, 5, 16, 29, 33, 70)),
                "recurrent_layers": pick(1, 2, 3) if size < 32 else 1,  # or no card would hold it
                "sequence_length": pick(1, 4, 7, 32),
                "hidden": tuple(min(width, 70) for width in settings["hidden"][:1]),
            }
        settings["hidden"] = settings["hidden"][:2]
        if not settings.get("shared", True):
            settings["critic_hidden"] = pick(None, (), (9, 35))
            if pick(True, False):
                observations = Dict(a=Box(-1, 1, (2,)), b=observations, c=Box(-1, 1, (11,)))
                settings["critic_only"] = pick(("a",), ("b",), ("a", "c"))
        if isinstance(actions, Box) and pick(True, False):
            actions = Box(10, 15, actions.shape)
        return observations, actions

    return adjust


def drawn(case, device, has_memory, algorithm=None):
    adjust = with_layers(case, has_memory)
    return random_agent(case, device, "fused", algorithm, case % 7 == 3, adjust)


@pytest.mark.parametrize("case", range(100, 115))
def test_layers_match_autograd(case, any_back_end):
    assert_matches_reference(drawn(case, any_back_end, False), iterations=2)
    algorithm = (None, pyacrl.VPG, pyacrl.REINFORCE)[case % 3]
    assert_each_gradient_matches(drawn(case + 15, any_back_end, False, algorithm))


@pytest.mark.parametrize("case", range(200, 218))
def test_memories_match_autograd(case, any_back_end):
    assert_matches_reference(drawn(case, any_back_end, True), iterations=2)
    assert_each_gradient_matches(drawn(case + 18, any_back_end, True), iterations=2)


@pytest.mark.parametrize(
    ("env", "cell", "shared"),
    [("CartPole-v1", "lstm", False), ("Pendulum-v1", "gru", True), ("Taxi-v4", "mingru", False)],
)
def test_many_sequences_of_native_envs_match_the_module(env, cell, shared, any_back_end):
    """Enough for shards, groups and tiles, with episodes cut by a time limit."""
    envs = pyacrl.make_vec(env, 101, max_episode_steps=6, device=any_back_end)
    settings = {"recurrent": cell, "recurrent_size": 10, "recurrent_layers": 2, "hidden": (7,)}
    settings |= {"n_steps": 19, "sequence_length": 8, "batch_size": 2000, "n_epochs": 1}
    settings |= {"shared": shared, "seed": 0, "device": any_back_end}
    agent = pyacrl.PPO(envs, engine="fused", **settings)
    assert_matches_reference(agent, iterations=2)

    def rollouts(engine):
        envs = pyacrl.make_vec(env, 101, max_episode_steps=6, device=any_back_end)
        twin = pyacrl.PPO(envs, engine=engine, learning_rate=0, **settings)
        twin.policy.load_state_dict(agent.policy.state_dict())
        buffer = twin.learn(2 * 19 * 101).buffer
        found = {name: to_numpy(x) for name, x in buffer.experience().items()}
        found["final_values"] = np.where(found["truncated"], found["final_values"], 0)
        return found | {"last_values": to_numpy(buffer.last_values)}

    expected = rollouts("torch")
    for name, found in rollouts("fused").items():
        np.testing.assert_allclose(found, expected[name], atol=2e-4, err_msg=name)


@pytest.mark.parametrize("activation", ACTIVATIONS[:3])
def test_activations_hold_over_their_whole_range(activation, any_back_end):
    settings = {"hidden": (1,), "activation": activation, "device": any_back_end}
    agent = pyacrl.A2C("MountainCar-v0", engine="fused", **settings)
    with torch.no_grad():
        for layer in agent.policy.critic[::2]:
            layer.weight.zero_()[0, 0] = 1
    inputs = np.r_[np.linspace(-12, 12, 4001), -1e6, -100, -41, 41, 100, 1e6].astype(np.float32)
    expected = agent.policy.critic[1](torch.tensor(inputs).double())
    found = agent.value(np.stack([inputs, 0 * inputs], 1))
    np.testing.assert_allclose(found, expected, rtol=5e-7, atol=5e-7)


@pytest.mark.parametrize("cell", CELLS)
def test_predict_and_value_follow_the_module(cell, any_back_end):
    settings = {"recurrent": cell, "recurrent_size": 20, "recurrent_layers": 2, "layer_norm": True}
    agent = pyacrl.A2C("Pendulum-v1", engine="fused", seed=0, device=any_back_end, **settings)
    policy, random = copy.deepcopy(agent.policy).cpu().double(), np.random.default_rng(0)
    state = torch.zeros(130, policy.recurrent_state_size).double()
    for t in range(4):
        observations, starts = random.normal(size=(130, 3)), random.random(130) < (0.3 if t else 1)
        with torch.no_grad():
            inputs = torch.tensor(observations), state, torch.tensor(starts)[None]
            means, _, values, state = policy(*inputs)
        np.testing.assert_allclose(
            agent.value(observations, episode_start=starts), values, atol=2e-5
        )
        np.testing.assert_allclose(
            agent.predict(observations, episode_start=starts), means, atol=1e-6
        )


@pytest.mark.parametrize("cell", CELLS)
def test_threads_and_a_checkpoint_change_no_bit(cell, tmp_path):
    settings = {"recurrent": cell, "recurrent_size": 24, "layer_norm": True, "activation": "gelu"}
    settings |= {"num_envs": 150, "n_steps": 20, "sequence_length": 16, "batch_size": 2000}
    settings |= {"n_epochs": 2, "seed": 1, "device": "cpu", "engine": "fused", "normalize": True}
    whole = pyacrl.PPO("CartPole-v1", threads=1, **settings).learn(9000)
    pyacrl.PPO("CartPole-v1", threads=2, **settings).learn(3000).save(tmp_path / "agent")
    resumed = pyacrl.load(tmp_path / "agent", threads=5).learn(6000)
    assert torch.equal(flat_weights(whole.policy), flat_weights(resumed.policy))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda policy: setattr(policy.heads.actor[2], "alpha", 2.0), "alpha=1.0"),
        (lambda policy: setattr(policy.heads.critic[1], "eps", 0.1), "eps=1e-05"),
        (lambda policy: policy.heads.actor.insert(3, nn.LayerNorm(64)), "LayerNorm in that"),
        (lambda policy: policy.heads.actor.append(nn.LayerNorm(2)), "does not fit|in turn"),
        (lambda policy: setattr(policy.memories[0], "cell", nn.RNNCell(4, 64)), "kind of memory"),
        (lambda policy: policy.memories[1].cell.register_forward_hook(lambda *_: None), "hook"),
        (lambda policy: policy.encoder.parts.__setitem__(0, nn.Tanh()), "the encoder"),
    ],
)
def test_a_changed_layer_leaves_the_fused_engine(change, reason):
    agent = pyacrl.A2C("CartPole-v1", recurrent="gru", activation="elu", layer_norm=True)
    assert agent.learn(5).engine == "fused"
    change(agent.policy)
    assert any(each in agent.learn(5).engine_reason for each in reason.split("|"))


def test_kernels_that_no_card_has_run_need_asking_for(device):
    settings = {"recurrent": "gru", "activation": "silu", "device": device}
    agent = pyacrl.A2C("CartPole-v1", **settings)
    is_held_back = device == "cuda" and {"recurrent", "silu"} & placement.UNTRIED_ON_CARD
    assert agent.engine == ("torch" if is_held_back else "fused")
    for kind in placement.UNTRIED_ON_CARD:
        with pytest.raises(fusion.Unfusable, match=f"{kind} have not run on a card"):
            fusion.require_tried_on_card(agent.config, {"tanh", kind})
    asked = pyacrl.A2C("CartPole-v1", engine="fused", **settings)
    fusion.require_tried_on_card(asked.config, placement.UNTRIED_ON_CARD)
