"""The suites behind the pages of scores and of the card's speed."""

import math
import sys
from argparse import Namespace
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
import torch

import pyacrl
from pyacrl.presets import all_presets, preset

ROOT = Path(__file__).parents[1]
BRIEF = Namespace(seconds=0.005, repeats=1)
FAMILIES = ("classic", "tabular", "box2d", "mujoco")


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: import_module(f"benchmarks.{name}")


def recorded(module, suite):
    results = module("results")
    return results.Record(results.read(ROOT / "benchmarks" / "results.json")[suite], {})


def test_every_preset_that_gymnasium_has_an_env_for_is_scored(module):
    scored = {
        (trainer.lower(), env_id)
        for name in FAMILIES
        for env_id, trainer, _ in module("suites.scores_presets").cells(
            recorded(module, f"scores-{name}")
        )
    }
    every = {(name, env_id) for name, by_env in all_presets().items() for env_id in by_env}
    assert every - scored == {("ppo", "DeathOvers-v0"), ("ppo", "ALE/*")}


@pytest.mark.parametrize("name", FAMILIES)
def test_the_recorded_runs_are_of_todays_presets_and_reach_their_targets(module, name):
    presets, plain = module("suites.scores_presets"), module("results").plain
    for env_id, trainer, runs in presets.cells(recorded(module, f"scores-{name}")):
        again = f"run: python -m benchmarks scores-{name} --rows '{env_id}/{trainer}/*'"
        assert all(run["settings"] == plain(preset(trainer.lower(), env_id)) for run in runs), again
        assert not presets.is_missed(getattr(presets, name.upper()), env_id, runs)


def test_no_recorded_case_leaves_out_a_seed_before_its_last(module):
    for name in (*FAMILIES, "general"):
        seeds = {}
        for case, _, seed in (row.rpartition("/") for row in recorded(module, f"scores-{name}")):
            seeds.setdefault(case, []).append(int(seed))
        for each in ([seed for seed in case if seed >= 100] for case in seeds.values()):
            assert each == [*range(100, 100 + len(each))]


def test_a_row_holds_what_a_user_would_get(module, tmp_path, capsys):
    path, name = tmp_path / "mine.json", "FrozenLake-v1/PPO/103"
    assert module("__main__").main(["scores-tabular", "--rows", name, "--results", str(path)]) == 0
    (row,) = module("results").read(path)["scores-tabular"]["rows"].values()
    agent = pyacrl.PPO.from_preset("FrozenLake-v1", seed=103, device="cpu", threads=1).learn()
    assert row["score"] == pytest.approx(agent.evaluate(1000).mean)
    last = agent.num_timesteps, agent.metrics.episode_return
    assert [line[-1] for line in row["curve"]] == pytest.approx(last, rel=1e-5)
    assert f"| FrozenLake-v1 | PPO | 1,000,000 | {row['score']:.3g} |" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("family", "env_id", "greedy", "training", "is_missed"),
    [
        ("BOX2D", "LunarLander-v3", (0, 200, 200), (0, 0, 0), False),
        ("BOX2D", "LunarLander-v3", (199, 199, 999), (999, 999, 999), True),
        ("MUJOCO", "Hopper-v5", (3000, 3000, 3000), (2000, 2000, 3200), False),
        ("MUJOCO", "Hopper-v5", (3000, 3000, 3000), (1000, 3000, 3000), True),
    ],
)
def test_the_median_score_is_judged_and_on_mujoco_the_mean_training_return_too(
    module, family, env_id, greedy, training, is_missed
):
    presets = module("suites.scores_presets")
    record = {
        f"{env_id}/PPO/{seed}": {
            "score": a,
            "curve": [[1, 2], [0, b]],
            "settings": {"total_steps": 2},
        }
        for seed, (a, b) in enumerate(zip(greedy, training, strict=True))
    }
    assert ("(missed)" in presets.table(getattr(presets, family), record)) == is_missed


def test_the_general_table_marks_whichever_side_is_ahead(module):
    scores = {"Taxi/general/100": 1, "Taxi/general/101": 2, "Taxi/defaults/100": 4}
    scores |= {"Dispatch/general/100": -20_000, "Dispatch/defaults/100": -30_000}
    table = module("suites.scores_general").table({k: {"score": x} for k, x in scores.items()})
    assert "| Taxi | 200,000 | 1.5 | **4** | 1 / 2 | 4 |" in table
    assert "| Dispatch | 200,000 | **-20.0k** | -30.0k |" in table


def test_a_race_stops_at_the_first_check_that_passes(module, monkeypatch):
    solve = module("suites.solve")
    returns = iter([100, 474, 475, 0])
    monkeypatch.setattr(solve, "greedy_return", lambda *_: next(returns))
    assert solve.solve("pyacrl", "CartPole-v1", 0, 0)["steps"] == 3 * 4096
    monkeypatch.setattr(solve, "MOST_STEPS", 4096)
    assert solve.solve("pyacrl", "CartPole-v1", 0, 0)["steps"] == math.inf


def test_without_a_card_nothing_is_recorded_for_one(module, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    module("__main__").main(["card", "--results", str(tmp_path / "card.json")])
    assert "a CUDA card" in capsys.readouterr().err and not (tmp_path / "card.json").exists()


def test_the_rows_of_the_card_suites_fill_their_tables(module):
    card = module("suites.card")
    ways = {name: way for name, way in card.PPO_WAYS.items() if way["engine"] != "jax"}
    row = card.ppo(card.cartpole(8), ways, BRIEF, "cpu")
    assert [*row["rates"]] == [*ways] and "| 8 envs |" in card.by_env_count({"8": row})
    assert "| step() |" in card.by_env_count({"8": card.step(8, BRIEF, "cpu")})
    row = card.gae(16, 8, BRIEF, "cpu")
    assert row["share"] == pytest.approx(16 * 8 * 17 / row["seconds"] / row["bandwidth"])
    assert "| 16 | 8 |" in card.gae_table({"16x8": row})
    workload, mode = card.PLACED[-1]
    row = card.placed(replace(workload, num_envs=2, batch_size=128), mode, BRIEF, "cpu")
    assert card.placed_table({workload.name: row}).endswith("k | CPU |")


def test_a_card_row_keeps_its_own_figures_when_the_peer_is_missing(module, monkeypatch):
    card = module("suites.card")
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(module("suite").IncompleteError, match="jax is not installed") as caught:
        card.ppo(card.cartpole(8), {"ours": card.FUSED, "JAX": card.JAX}, BRIEF, "cpu")
    assert [*caught.value.row["rates"]] == ["ours"] and not caught.value.is_failure


def test_an_engine_that_does_not_learn_fails_the_card_check(module):
    card = module("suites.card")
    idle = card.FUSED | {"num_envs": 8, "batch_size": 256, "total_steps": 256}
    with pytest.raises(module("suite").IncompleteError, match="475") as caught:
        card.learn("CartPole-v1", idle, BRIEF, "cpu")
    assert caught.value.is_failure and len(caught.value.row["scores"]) == 3
