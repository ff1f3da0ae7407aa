"""Each kind of memory, and an MLP, on tasks that need a memory."""

from functools import partial
from statistics import median
from typing import Any, NamedTuple

import pyacrl
from benchmarks import text
from benchmarks.results import Record, Row
from benchmarks.suite import Suite
from benchmarks.suites import seeds
from benchmarks.suites.scores_general import imported
from benchmarks.suites.seeds import figure
from examples.envs import key_door
from examples.recurrent_cartpole import positions_only

SEEDS = range(seeds.FIRST_SEED, seeds.FIRST_SEED + 10)


class Task(NamedTuple):
    title: str
    env: Any
    best: int
    settings: dict[str, Any]
    needs: str = "gymnasium"


SHARED: dict[str, Any] = {
    "num_envs": 32,
    "n_steps": 32,
    "batch_size": 512,
    "n_epochs": 8,
    "hidden": (64,),
    "shared": True,
    "learning_rate": 3e-3,
    "learning_rate_schedule": "linear",
    "normalize": True,
}
TASKS = {
    "cartpole": Task(
        "CartPole without velocities",
        positions_only,
        500,
        {"total_steps": 300_000, "gamma": 0.98, "sequence_length": 16, "shared": False},
    ),
    "repeat-previous": Task(
        "RepeatPrevious",
        imported("popgym.envs", "RepeatPreviousEasy"),
        1,
        {"total_steps": 300_000, "gamma": 0.5, "learning_rate": 1e-2},
        "popgym",
    ),
    "key-door": Task(
        "KeyDoor",
        key_door.make,
        1,
        {"total_steps": 1_000_000, "n_epochs": 4, "ent_coef": 0.01, "vectorization_mode": "jit"},
        "numba",
    ),
}
POLICIES: dict[str, tuple[str, dict[str, Any]]] = {
    "lstm": ("LSTM", {"recurrent": "lstm"}),
    "gru": ("GRU", {"recurrent": "gru"}),
    "mingru": ("Two minGRU layers", {"recurrent": "mingru", "recurrent_layers": 2}),
    "mlp": ("No memory", {"hidden": (64, 64)}),
}


def train(task: Task, policy: dict[str, Any], _: object) -> Row:
    seeds.require(task.needs)
    settings = SHARED | task.settings | policy | seeds.ONE_CORE
    agents = (pyacrl.PPO(task.env, seed=seed, **settings) for seed in SEEDS)
    scores = seeds.scores(seeds.train_and_score(agent, 100) for agent in agents)
    return {"median": median(scores), "worst": min(scores), "scores": scores}


def table(record: Record) -> str:
    def line(name: str, task: Task) -> tuple[object, ...]:
        rows = (record.get(f"{name}/{policy}") for policy in POLICIES)
        cells = (f"{figure(r['median'])} ({figure(r['worst'])})" if r else "" for r in rows)
        return task.title, f"{task.settings['total_steps']:,}", task.best, *cells

    header = "Task", "Steps", "Best possible", *(title for title, _ in POLICIES.values())
    return text.table(header, (line(name, task) for name, task in TASKS.items()))


SUITES = [
    Suite(
        "scores-memory",
        "LSTM, GRU and minGRU on tasks that need a memory",
        {
            f"{name}/{policy}": partial(train, task, settings)
            for name, task in TASKS.items()
            for policy, (_, settings) in POLICIES.items()
        },
        {"table": table},
        group="scores",
        packages=("popgym",),
    )
]
