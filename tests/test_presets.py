"""The presets, and the two examples that compare trainers."""

import runpy
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import pyacrl
from pyacrl.config import CONFIGS
from pyacrl.presets import all_presets

ROOT = Path(__file__).parents[1]
PRESETS = [(name, env_id) for name, by_env in all_presets().items() for env_id in by_env]
SEED = 1000  # the presets were tuned on 0 to 9
# Far above an untrained policy and below the targets, so for any seed.
FLOORS = {
    "Acrobot-v1": -120,
    "Pendulum-v1": -400,
    "MountainCar-v0": -150,
    "MountainCarContinuous-v0": 80,
    "FrozenLake-v1": 0.5,
    "CliffWalking-v1": -20,
}


@pytest.mark.parametrize(("name", "env_id"), PRESETS)
def test_each_preset_is_valid_and_has_a_budget(name, env_id):
    settings = all_presets()[name][env_id]
    config = CONFIGS[name].from_settings(settings)
    assert settings["total_steps"] >= 10 * config.num_envs * config.n_steps
    assert not {"seed", "device", "engine", "threads"} & set(settings)
    assert env_id in [*pyacrl.envs.native_envs(), *gymnasium.registry, "ALE/*"]


# TRPO's take several seconds each, and are left to the benchmark.
@pytest.mark.parametrize(
    ("name", "env_id"), [cell for cell in PRESETS if cell[0] != "trpo" and cell[1] in FLOORS]
)
def test_a_preset_learns_on_half_its_budget(name, env_id):
    steps = all_presets()[name][env_id]["total_steps"] // 2
    trainer = getattr(pyacrl, name.upper())
    agent = trainer.from_preset(
        env_id, total_steps=steps, seed=SEED, device="cpu", threads=1
    ).learn()
    assert agent.engine == "fused"
    assert agent.evaluate(200, max_steps=1000).mean > FLOORS[env_id]


def test_the_variance_example_is_unbiased_and_its_noise_falls_in_order():
    example = runpy.run_path(ROOT / "examples" / "estimator_variance.py")
    count, variances = 10_000, []
    for each in example["estimates"](example["play"](count, 0), example["EXACT"].values).values():
        error = abs(each.mean(0) - example["EXACT_GRADIENT"])
        assert (error <= 4.5 * each.std(0) / count**0.5 + 1e-6).all()
        variances.append(each.var(0).sum())
    assert len(variances) == 6 and variances == sorted(variances, reverse=True)


def test_in_the_step_size_example_ppo_survives_a_rate_that_a2c_does_not():
    curve = runpy.run_path(ROOT / "examples" / "step_size.py")["learning_curve"]
    a2c, ppo = (
        np.median([curve(trainer, 0.03, seed, 130_000)[-20:, 1].mean() for seed in range(5)])
        for trainer in (pyacrl.A2C, pyacrl.PPO)
    )
    assert ppo > 400 and ppo > a2c + 50
