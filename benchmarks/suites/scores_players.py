"""The general preset on a PettingZoo game, mpe2's simple_spread."""

from statistics import fmean
from typing import Any

import pyacrl
from benchmarks import text
from benchmarks.results import Record, Row
from benchmarks.suite import Suite
from benchmarks.suites import seeds

STEPS = 2_000_000
GAMES = 200


def _make_game() -> Any:
    seeds.require("mpe2")
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env


def train(seed: int) -> Row:
    settings = {"total_steps": STEPS, "vectorization_mode": "sync", **seeds.ONE_CORE}
    return seeds.train_and_score(pyacrl.PPO.from_preset(_make_game(), seed=seed, **settings), GAMES)


def play_at_random(seed: int) -> Row:
    game, returns = _make_game()(), []
    game.reset(seed=seed)
    for place, name in enumerate(game.possible_agents):
        game.action_space(name).seed(1000 * seed + place)
    for _ in range(GAMES):
        game.reset()
        returns.append(0.0)
        while game.agents:
            rewards = game.step({name: game.action_space(name).sample() for name in game.agents})[1]
            returns[-1] += fmean(rewards.values())
    return {"score": fmean(returns)}


def table(record: Record) -> str:
    titles = {"random": "Random play", "trained": f"The general preset, after {STEPS:,} steps"}
    cases = seeds.by_case(record).items()
    rows = ((titles[case], len(runs), seeds.figures(seeds.scores(runs))) for case, runs in cases)
    return text.table(("Policy", "Seeds", "Each seed's score"), rows)


SUITES = [
    Suite(
        "scores-players",
        "the general preset on simple_spread",
        seeds.rows({"random": play_at_random, "trained": train}, 3, first=0),
        {"table": table},
        group="scores",
        packages=("pettingzoo", "mpe2"),
    )
]
