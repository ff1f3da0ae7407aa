"""Where pyacrl.sb3's models go under SB3's default device, on a machine that has a card."""

import logging

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import Env, spaces
from sb3_runs import one_torch_thread  # noqa: F401

import pyacrl.sb3
from pyacrl.sb3 import PPO

pytestmark = pytest.mark.filterwarnings("ignore:You are trying to run .* on the GPU")


class Screen(Env):
    observation_space = spaces.Box(0, 255, (1, 36, 36), np.uint8)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros((1, 36, 36), np.uint8), {}

    def step(self, action):
        return self.reset()[0], 0.0, True, False, {}


@pytest.fixture(params=["faked", pytest.param("real", marks=pytest.mark.cuda)])
def card(request, monkeypatch):
    """Gives the device of a model's weights. With a faked card, that is where they were sent."""
    if request.param == "real":
        return lambda model: model.policy.device.type

    def send(policy, device):
        policy.sent_to = device.type
        return policy

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.nn.Module, "to", send)
    return lambda model: model.policy.sent_to


def said_devices(capsys):
    return [line for line in capsys.readouterr().out.splitlines() if line.startswith("Using")]


@pytest.mark.parametrize("name", ["PPO", "A2C"])
def test_the_default_is_the_native_path(name, card, capsys, caplog):
    def train(**device):
        torch.manual_seed(0), np.random.seed(0)
        envs = pyacrl.sb3.VecEnv("CartPole-v1", seed=0)
        model = getattr(pyacrl.sb3, name)("MlpPolicy", envs, n_steps=64, verbose=1, **device)
        return model.learn(128)

    with caplog.at_level(logging.INFO, "pyacrl"):
        model = train()
    assert (model.device.type, card(model), model.fallbacks, model.verbose) == ("cpu", "cpu", {}, 1)
    assert said_devices(capsys) == ["Using cpu device"] and "runs on cpu" in caplog.text
    wanted = train(device="cpu").policy.state_dict()
    torch.testing.assert_close(model.policy.state_dict(), wanted, rtol=0, atol=0)


def test_sb3_still_says_what_it_does_to_the_env(card, capsys):
    said = []
    for kind, device in [(PPO, "auto"), (sb3.PPO, "cpu")]:
        kind("MlpPolicy", "CartPole-v1", verbose=1, device=device)
        said.append(sorted(capsys.readouterr().out.splitlines()))
    assert said[0] == said[1]


def test_a_loaded_model_goes_on_natively(card, tmp_path):
    PPO("MlpPolicy", "CartPole-v1", n_steps=64, seed=0).learn(64).save(path := tmp_path / "a.zip")
    model = PPO.load(path, pyacrl.sb3.VecEnv("CartPole-v1")).learn(64)
    assert (card(model), model.fallbacks) == ("cpu", {})
    model.set_parameters(path)
    assert model.learn(64).fallbacks == {}
    stock = sb3.PPO("MlpPolicy", "CartPole-v1", device="cpu")
    assert vars(sb3.PPO.load(path, device="cpu")).keys() == vars(stock).keys()


@pytest.mark.parametrize(
    ("policy", "make_env", "settings"),
    [
        ("CnnPolicy", Screen, {}),
        ("MlpPolicy", lambda: pyacrl.sb3.VecEnv("Pendulum-v1"), {"use_sde": True}),
        (
            "MlpPolicy",
            lambda: pyacrl.sb3.VecEnv("CartPole-v1", 64),
            {"batch_size": 2048, "policy_kwargs": {"net_arch": [512, 512], "ortho_init": False}},
        ),
    ],
)
def test_other_models_keep_the_card(policy, make_env, settings, card, capsys, tmp_path):
    model = PPO(policy, make_env(), n_steps=64, verbose=1, **settings)
    assert model.device.type == card(model) == model.rollout_buffer.device.type == "cuda"
    assert said_devices(capsys) == ["Using cuda device"]
    model.save(tmp_path / "a.zip")
    loaded = PPO.load(tmp_path / "a.zip", make_env())
    assert card(loaded) == "cuda"
    if loaded.policy.device.type == "cuda":
        assert "rollout" in loaded.learn(1).fallbacks


@pytest.mark.parametrize("asked", ["cuda", torch.device("cuda"), "cpu"])
def test_a_device_that_is_asked_for_is_taken(asked, card):
    assert card(PPO("MlpPolicy", "CartPole-v1", device=asked)) == str(asked)


@pytest.mark.cuda
def test_a_model_that_stock_sb3_trained_on_a_card_loads_onto_the_native_path(tmp_path):
    stock = sb3.PPO("MlpPolicy", "CartPole-v1", n_steps=64, seed=0).learn(64)
    stock.save(path := tmp_path / "a.zip")
    assert PPO.load(path, device="cuda").policy.device.type == "cuda"
    assert PPO.load(path, pyacrl.sb3.VecEnv("CartPole-v1")).learn(64).fallbacks == {}
