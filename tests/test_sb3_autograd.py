"""Policies that the fused engine cannot run, in pyacrl.sb3's loop, against stock code."""

import copy

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from gymnasium.wrappers import TransformObservation
from sb3_contrib.common.maskable.policies import MaskableMultiInputActorCriticPolicy
from sb3_runs import (
    assert_same_runs,
    assert_same_weights,
    build,
    one_torch_thread,  # noqa: F401
    run_both,
)
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from test_sb3_spaces import ACTIONS, MIXED, made
from test_sb3_whole import short
from torch import nn

import pyacrl.sb3

BY_TORCH = {"rollout": "torch", "update": "torch"}
IMAGE = Box(0, 255, (36, 36, 3), np.uint8)
SOFTPLUS = {"activation_fn": nn.Softplus, "net_arch": [8]}


class Normed(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 6)
        self.layers = nn.Sequential(nn.Linear(3, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh())

    def forward(self, observations):
        return self.layers(observations)


class Doubting(ActorCriticPolicy):
    def forward(self, obs, deterministic=False):
        actions, values, log_probs = super().forward(obs, deterministic)
        return actions, 0.5 * values, log_probs

    def predict_values(self, obs):
        return super().predict_values(obs) + 1

    def evaluate_actions(self, obs, actions):
        values, log_probs, _ = super().evaluate_actions(obs, actions)
        return 2 * values, log_probs, None


class Loud(MaskableMultiInputActorCriticPolicy):
    def evaluate_actions(self, obs, actions, action_masks=None):
        values, log_probs, entropies = super().evaluate_actions(obs, actions, action_masks)
        return values, log_probs, 3 * entropies


def hook_a_layer(model):
    model.policy.action_net.register_forward_hook(lambda module, inputs, output: 2 * output)


def add_parameter(model):
    model.policy.extra = nn.Parameter(torch.zeros(1))


def leave_the_critic_out(model):
    """Nothing clears its gradients then, and they count in the clipped norm."""
    policy = model.policy
    policy.optimizer = torch.optim.SGD([policy.log_std, *policy.action_net.parameters()], 1, 0.5)


@pytest.mark.parametrize(
    ("algorithm", "options", "change", "reason"),
    [
        ("PPO", {"features_extractor_class": Normed}, None, "Normed"),
        (
            "A2C",
            {"features_extractor_class": Normed, "share_features_extractor": False},
            None,
            "No",
        ),
        ("PPO", SOFTPLUS | {"optimizer_class": torch.optim.AdamW}, None, "Softplus"),
        ("PPO", SOFTPLUS, leave_the_critic_out, "Softplus"),
        ("PPO", {}, hook_a_layer, "hook"),
        ("PPO", {}, add_parameter, "parameters of its own"),
    ],
)
def test_any_layers_give_the_stock_run_given_its_actions(algorithm, options, change, reason):
    def drive(model):
        if change:
            change(model)
        model.learn(96, log_interval=1)

    ours, _ = run_both(algorithm, short(), drive, policy_kwargs=options, ent_coef=0.1)
    assert ours.engines == BY_TORCH and reason in ours.fallbacks["rollout"]
    assert "env" not in ours.fallbacks


def test_ppos_settings_hold_under_autograd():
    settings = {"target_kl": 2e-4, "n_epochs": 8, "learning_rate": 1e-2, "clip_range_vf": 0.01}
    settings |= {"clip_range": lambda left: 0.01 + left / 50, "vf_coef": 0.2, "max_grad_norm": 3}
    ours, stock = run_both("PPO", short(), policy_kwargs=SOFTPLUS, **settings)
    assert ours.engines == BY_TORCH and stock._n_updates < 3 * 8


@pytest.mark.parametrize("algorithm", ["PPO", "MaskablePPO"])
@pytest.mark.parametrize("acted", ACTIONS)
def test_every_discrete_space_with_and_without_masks(algorithm, acted):
    ours, _ = run_both(algorithm, made(MIXED, acted), policy_kwargs=SOFTPLUS, ent_coef=0.1)
    assert ours.engines == BY_TORCH


@pytest.mark.parametrize(
    ("policy", "observed"),
    [
        ("CnnPolicy", IMAGE),
        ("MultiInputPolicy", Dict(x=IMAGE, a=Discrete(3))),
        ("MlpPolicy", IMAGE),
    ],
)
def test_images(policy, observed):
    # Adam would blow the rounding errors of a nearly dead ReLU's gradient up into whole steps.
    options = {"optimizer_kwargs": {"eps": 1e-2}, "ortho_init": False}
    settings = {"policy": policy, "n_steps": 6, "batch_size": 6, "policy_kwargs": options}
    ours, _ = run_both("PPO", made(observed, Discrete(3)), learning_rate=1e-3, **settings)
    assert ours.engines == BY_TORCH and "images" in ours.fallbacks["update"]


def test_a_hook_may_view_what_a_convolution_gives():
    env = made(Box(0, 255, (3, 36, 36), np.uint8), Discrete(3))()
    model, _ = build(pyacrl.sb3, "A2C", env, policy="CnnPolicy", n_steps=2)
    layer, shapes = model.policy.features_extractor.cnn[0], []
    layer.register_forward_hook(lambda _, __, out: shapes.append(out.view(len(out), -1).shape))
    model.learn(4)
    assert shapes[-1] == (4, 32 * 8 * 8)


def hook_the_policy(model):
    model.policy.register_forward_hook(lambda _, __, out: (out[0], out[1] + 1, out[2]))


def replace_a_method(model):
    model.policy.predict_values = lambda observations: torch.zeros(len(observations), 1)


SDE = {"use_sde": True, "sde_sample_freq": 5}


@pytest.mark.parametrize(
    ("algorithm", "make_env", "settings", "change"),
    [
        ("PPO", short(), {"policy": Doubting}, None),
        ("A2C", short("CartPole-v1"), {"policy": Doubting}, None),
        ("PPO", made(MIXED["m"], MultiBinary(3)), {"policy": Doubting}, None),
        ("MaskablePPO", made(MIXED, ACTIONS[1]), {"policy": Loud}, None),
        ("PPO", short(), {}, hook_the_policy),
        ("PPO", short(), {}, replace_a_method),
        ("PPO", short(), SDE, None),
        ("A2C", short(), {"use_sde": True, "policy_kwargs": {"use_expln": True}}, None),
        ("PPO", short(), SDE | {"policy_kwargs": {"full_std": False}}, None),
        (
            "PPO",
            short(),
            SDE | {"policy_kwargs": {"squash_output": True, "log_std_init": -3}},
            None,
        ),
    ],
)
def test_own_methods_and_gsde_give_the_stock_run_of_that_seed(
    algorithm, make_env, settings, change
):
    tapes = []
    for library in (pyacrl.sb3, sb3):
        model, tape = build(library, algorithm, make_env(), ent_coef=0.1, **settings)
        if change:
            change(model)
        model.learn(96, log_interval=1)
        tapes.append(tape)
    assert_same_runs(*tapes)
    assert tapes[0].model.engines == BY_TORCH


@pytest.mark.parametrize("algorithm", ["PPO", "A2C"])
@pytest.mark.parametrize("options", [{}, SOFTPLUS], ids=["fused", "torch"])
@pytest.mark.parametrize("acted", [MultiBinary(4), Box(-1, 1, (2,))], ids=["bits", "box"])
def test_gradients_are_stocks_on_stocks_own_rollout(algorithm, options, acted):
    settings = {"policy_kwargs": options, "ent_coef": 0.1, "learning_rate": 2e-3}
    stock, ours = (
        build(library, algorithm, made(MultiBinary(4), acted)(), **settings)[0]
        for library in (sb3, pyacrl.sb3)
    )
    stock.learn(96)
    ours.set_parameters(copy.deepcopy(stock.get_parameters()))
    ours.rollout_buffer = copy.deepcopy(stock.rollout_buffer)
    for model in (ours, stock):
        np.random.seed(0)
        model.train()
    assert ours.engines == {"update": "torch" if options else "fused"}
    for mine, theirs in zip(ours.policy.parameters(), stock.policy.parameters(), strict=True):
        assert (mine.grad - theirs.grad).norm() <= 1e-4 * theirs.grad.norm()
    assert_same_weights(ours, stock)


def test_sampled_actions_have_the_policys_odds():
    settings = {"policy_kwargs": SOFTPLUS, "n_steps": 600, "learning_rate": 0}
    model, _ = build(pyacrl.sb3, "A2C", made(Discrete(2), MultiBinary(3))(), **settings)
    odds = torch.tensor([0.1, 0.5, 0.8])
    model.policy.action_net.weight.data.zero_()
    model.policy.action_net.bias.data[:] = odds.logit()
    assert model.learn(1200).rollout_buffer.actions.mean(0) == pytest.approx(odds, abs=0.06)


def test_the_engine_may_change_back_and_forth():
    def drive(model):
        model.learn(48)
        hook = model.policy.value_net.register_forward_hook(lambda _, __, value: value + 1)
        model.learn(48)
        hook.remove()
        model.learn(48)

    ours, _ = run_both("PPO", made(MIXED, MultiBinary(3)), drive)
    assert set(ours.engines.values()) == {"fused"}


def test_a_nan_stops_training_before_the_weights_move():
    def poison(env):
        return TransformObservation(env, lambda x: x * np.nan, None)

    model, _ = build(pyacrl.sb3, "PPO", short(wrapper_class=poison)(), policy_kwargs=SOFTPLUS)
    before = model.policy.parameters_to_vector()
    with pytest.raises(ValueError, match="of env 0 at step 0"):
        model.learn(48)
    model.set_env(short()())
    model.policy.log_std.register_hook(lambda gradient: gradient * np.nan)
    with pytest.raises(ValueError, match="the gradient is not finite"):
        model.learn(48)
    assert np.array_equal(model.policy.parameters_to_vector(), before)
    assert model.policy.optimizer.param_groups[0]["fused"] is None


def test_zips_go_both_ways(tmp_path):
    options = {"policy_kwargs": {"features_extractor_class": Normed}}
    model = build(pyacrl.sb3, "PPO", short()(), **options)[0].learn(48)
    for kind in (sb3.PPO, pyacrl.sb3.PPO):
        model.save(tmp_path / "model")
        saved, model = model, kind.load(tmp_path / "model", short()(), device="cpu")
        assert_same_weights(saved, model)
        model.learn(48)
    assert {float(state["step"]) for state in model.policy.optimizer.state.values()} == {24}
