"""The interquartile mean, its interval, and `pyacrl eval` of a folder of seeds."""

import itertools
from pathlib import Path

import numpy as np
import pytest

import pyacrl
from pyacrl.runs import statistics


@pytest.mark.parametrize(
    ("samples", "mean"),
    [([5], 5), ([1, 2, 9], 4), ([100, 1, 2, 3], 2.5), ([7, -90, 1, 2, 3, 4, 5, 6, 90], 4)],
)
def test_the_interquartile_mean_drops_a_quarter_at_each_end(samples, mean):
    assert statistics.interquartile_mean(samples) == mean


@pytest.mark.parametrize("seed", range(3))
def test_the_interval_is_that_of_all_possible_resamples(seed):
    samples = np.random.default_rng(seed).lognormal(size=6)
    every = np.array([sum(sorted(x)[1:5]) / 4 for x in itertools.product(samples, repeat=6)])
    for end, share in zip(statistics.bootstrap_interval(samples), (0.025, 0.975), strict=True):
        assert (every < end - 1e-9).mean() - 0.005 < share < (every < end + 1e-9).mean() + 0.005


def test_scores_that_hardly_differ_are_described():
    assert statistics.describe_interquartile_mean([500] * 3) == "500 (all the same)"
    words = statistics.describe_interquartile_mean([500] * 49 + [20])
    assert words == "500.0 (95% bootstrap interval 500.0 to 500.0)"


def test_eval_scores_each_seed_of_a_folder_and_none_may_be_missing(run):
    scores = []
    for seed in (2, 3, 10, 11, 12):
        agent = pyacrl.PPO("CartPole-v1", n_steps=64, seed=seed).learn(64)
        agent.save(f"a/seed-{seed}/latest.safetensors")
        scores.append(agent.evaluate(7, seed=1).mean)
    code, output, _ = run("eval a --episodes 7 --seed 1")
    lines = output.splitlines()
    assert code == 0 and lines[3].startswith(f"Seed 10: {scores[2]:.5g} (PPO after 64 steps")
    assert float(lines[6].split()[5]) == pytest.approx(np.mean(sorted(scores)[1:4]), abs=0.051)
    assert "95% bootstrap interval" in lines[6]

    Path("a/seed-13").mkdir()
    code, output, errors = run("eval a")
    assert code == 2 and not output and "seed-13 holds no latest" in errors
