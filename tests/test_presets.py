"""The presets, the benchmark that scores them, and the two examples that compare trainers."""

import importlib.util
import json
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


@pytest.fixture
def scores():
    pytest.importorskip("matplotlib")
    spec = importlib.util.spec_from_file_location("scores", ROOT / "benchmarks" / "scores.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_the_benchmark_covers_every_preset_that_gymnasium_has_an_env_for(scores):
    judged = [cell for suite in scores.SUITES for cell in scores.parse([suite]).presets]
    assert set(PRESETS) - set(judged) == {("ppo", "DeathOvers-v0"), ("ppo", "ALE/*")}


def test_the_benchmark_reports_what_a_user_would_get(scores, tmp_path):
    arguments = ["tabular", "--envs", "FrozenLake-v1", "--seeds", "3", "--out", str(tmp_path)]
    assert scores.main(arguments) == 0
    expected = pyacrl.PPO.from_preset("FrozenLake-v1", seed=3, device="cpu", threads=1).learn()
    path = tmp_path / "ppo-FrozenLake-v1-3.json"
    run = json.loads(path.read_text())
    assert run["score"] == expected.evaluate(1000).mean
    assert run["curve"][-1] == [expected.num_timesteps, expected.metrics.episode_return]
    assert (tmp_path / "tabular.png").read_bytes().startswith(b"\x89PNG")

    path.write_text(json.dumps(run | {"score": 0.25}))
    assert scores.main([*arguments, "--resume"]) == 1
    assert "| PPO | 0.25 | 0.7 (missed) |" in (tmp_path / "tabular.md").read_text()
    path.write_text(json.dumps(run | {"score": 0.25, "settings": {"total_steps": 1}}))
    assert scores.main([*arguments, "--resume"]) == 0


@pytest.mark.parametrize(
    ("suite", "env_id", "greedy", "training", "is_missed"),
    [
        ("box2d", "LunarLander-v3", (0, 200, 200), (0, 0, 0), False),
        ("box2d", "LunarLander-v3", (199, 199, 999), (999, 999, 999), True),
        ("mujoco", "Hopper-v5", (3000, 3000, 3000), (2000, 2000, 3200), False),
        ("mujoco", "Hopper-v5", (3000, 3000, 3000), (1000, 3000, 3000), True),
    ],
)
def test_the_median_score_is_judged_and_on_mujoco_the_mean_training_return_too(
    scores, suite, env_id, greedy, training, is_missed
):
    runs = [
        scores.Run("ppo", env_id, 0, {}, score, 1.0, [(1, 0.0), (2, last)])
        for score, last in zip(greedy, training, strict=True)
    ]
    assert scores.is_missed(runs, scores.SUITES[suite]) == is_missed


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("--envs Hopper-v5", "no env Hopper-v5"),
        ("mujoco --algos npg", "no preset"),
        ("--seeds -1", "negative"),
    ],
)
def test_the_benchmark_refuses_bad_arguments(scores, capsys, arguments, said):
    with pytest.raises(SystemExit):
        scores.main(arguments.split())
    assert said in capsys.readouterr().err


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
