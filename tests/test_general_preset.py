"""The preset of envs that have none of their own."""

import runpy
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import pyacrl
from pyacrl import PPO
from pyacrl.config import CONFIGS
from pyacrl.envs.outline import Outline
from pyacrl.general_preset import general_preset
from pyacrl.presets import preset
from pyacrl.runs.job import read_values

Battery = runpy.run_path(Path(__file__).parents[1] / "benchmarks" / "physical_envs.py")["Battery"]
made = []


class Still(gymnasium.Env):
    def __init__(self, shape=(3,), dtype="float32"):
        self.observation_space = spaces.Box(0, 255, tuple(shape), dtype)
        self.action_space, self.is_closed = spaces.Discrete(2), False
        made.append(self)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.low, {}

    def step(self, action):
        return self.observation_space.low, 1.0, True, False, {}

    def close(self):
        self.is_closed = True


def pendulum():
    return gymnasium.make("Pendulum-v1")


def test_it_learns_in_physical_units_where_the_defaults_do_not():
    """Trading on the hour alone earns about 50,000 cents."""
    general = PPO.from_preset(Battery, total_steps=50_000, seed=1000).learn()
    assert general.engine == "fused" and general.evaluate(20).mean > 40_000
    assert PPO(Battery, seed=1000).learn(50_000).evaluate(20).mean < 20_000


def test_only_the_spaces_count_and_never_the_name():
    assert preset("ppo", pendulum) == preset("ppo", Battery) != preset("ppo", Still)
    assert preset("ppo", "Taxi-v4") == preset("ppo", Still)
    assert preset("ppo", "Pendulum-v1") != preset("ppo", pendulum)  # an id may have its own


@pytest.mark.parametrize("name", CONFIGS)
def test_every_algorithm_takes_it_and_may_learn_past_its_budget(name):
    agent = getattr(pyacrl, name.upper()).from_preset(Still, total_steps=256, seed=0).learn()
    assert agent.config.normalize and agent.config.num_envs > 1
    assert agent.learn(1).metrics.learning_rate > 0


def test_an_env_that_has_a_number_of_its_own_keeps_it():
    one = pendulum()
    sources = [
        (one, 1),
        (lambda: one, 1),
        (pyacrl.make_vec("Pendulum-v1", 300), 300),
        (lambda: gymnasium.make_vec("Pendulum-v1", 3), 3),
        (lambda: gymnasium.make_vec("Pendulum-v1", 1), 1),
        (lambda num_envs: pyacrl.make_vec("Pendulum-v1", num_envs), 8),
    ]
    for source, count in sources:
        assert PPO.from_preset(source, total_steps=64).learn().envs.num_envs == count


def test_the_env_that_is_looked_at_gets_its_keywords_and_is_closed_unless_it_is_the_user_s():
    made.clear()
    assert preset("ppo", Still, {"env_kwargs": {"shape": [7, 7, 3], "dtype": "uint8"}})["network"]
    own = Still()
    preset("ppo", lambda: own)
    assert [env.is_closed for env in made] == [True, False]


@pytest.mark.parametrize(
    ("shape", "given", "engine", "is_normalized"),
    [
        ((7, 7, 3), {}, "fused", True),
        ((7, 7, 3), {"network": "cnn"}, "torch", False),
        ((48, 48, 3), {}, "torch", False),
        ((48, 48, 3), {"normalize": True}, "torch", True),
    ],
)
def test_large_images_get_convolutions_and_small_ones_none(shape, given, engine, is_normalized):
    agent = PPO.from_preset(lambda: Still(shape, "uint8"), total_steps=64, device="cpu", **given)
    assert (agent.engine, agent.config.normalizes_observations) == (engine, is_normalized)
    assert agent.config.normalizes_rewards


def test_a_module_of_the_user_s_gets_pixels_as_they_are():
    env = Still((7, 7, 3), "uint8")
    module = pyacrl.MlpPolicy(env.observation_space, env.action_space)
    assert not PPO.from_preset(env, policy=module).config.normalizes_observations
    assert not PPO.from_preset(env, encoder=torch.nn.Flatten()).config.normalizes_observations


def test_any_budget_and_number_of_envs_and_ranks_gives_sizes_that_fit(monkeypatch):
    random, env = np.random.default_rng(0), Still()
    monkeypatch.setenv("RANK", "0")
    for _ in range(300):
        name, total = random.choice([*CONFIGS]), int(10 ** random.uniform(0, 10))
        own, ranks = random.choice([None, 1, 3, 100, 4096]), int(random.integers(1, 8))
        monkeypatch.setenv("WORLD_SIZE", str(ranks))
        outline = Outline(env.observation_space, env.action_space, own)
        config = CONFIGS[name](**general_preset(name, outline, {"total_steps": total}))
        assert config.num_envs % ranks == 0 == config.samples_per_step() % ranks
        assert own is None or config.num_envs == own * ranks
        assert own or total < 20_000 or total > 20 * config.num_envs * config.n_steps


@pytest.mark.parametrize(
    "given",
    [
        {"learning_rate": 1e-6},
        {"learning_rate_schedule": "adaptive", "target_kl": 0.01},
        {"normalize": False, "num_envs": 5, "n_steps": 7},
        {"recurrent": "gru"},
    ],
)
def test_keywords_go_over_it(given):
    config = PPO.from_preset(Still, total_steps=64, **given).learn().config
    assert {name: getattr(config, name) for name in given} == given
    assert config.normalizes_observations == config.normalizes_rewards == config.normalize


def test_the_command_takes_the_same_and_a_resumed_run_keeps_its_own(run):
    env, keywords = "test_general_preset:Still", "--env-kwargs shape=[48,48] dtype=uint8"
    code, output, _ = run(f"train {env} --total-steps 99 --n-epochs 1 --seed 0 {keywords} --out a")
    assert code == 0 and "with the general preset" in output
    given = {"total_steps": 99, "n_epochs": 1, "seed": 0}
    expected = PPO.from_preset(Still, env_kwargs={"shape": [48, 48], "dtype": "uint8"}, **given)
    assert pyacrl.load("a", env).config == expected.config

    assert run(f"train {env} --no-preset --total-steps 64 --n-steps 64 --out b")[0] == 0
    path = Path("b/config.toml")  # as it was written before there was a floor
    lines = path.read_text().replace("preset = false", "preset = true").splitlines(keepends=True)
    path.write_text("".join(line for line in lines if not line.startswith("min_")))
    assert run(f"train {env} --resume b --total-steps 128")[0] == 0
    assert read_values(path)["min_learning_rate"] is None


def test_a_bad_keyword_gets_the_constructor_s_error():
    with pytest.raises(TypeError, match="total_steps must be an integer"):
        PPO.from_preset(Still, total_steps="many")
    with pytest.raises(TypeError, match="env must be an id"):
        PPO.from_preset(3)


@pytest.mark.parametrize(("length", "gamma"), [(30, 0.995), (12, 0.995), (31, 1 - 2 / 30)])
def test_a_short_time_limit_lowers_gamma_only_where_it_cuts_episodes(length, gamma):
    class Lasting(Still):
        def reset(self, *, seed=None, options=None):
            self.left = length
            return super().reset()

        def step(self, action):
            self.left -= 1
            return self.observation_space.low, np.random.random(), not self.left, False, {}

    before = np.random.get_state()[1:3]
    settings = preset("ppo", lambda: gymnasium.wrappers.TimeLimit(Lasting(), 30), {})
    assert settings["gamma"] == gamma
    np.testing.assert_equal(np.random.get_state()[1:3], before)
