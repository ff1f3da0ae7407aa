"""The general preset beside the constructor's defaults, which are Stable-Baselines3's."""

import importlib
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import gymnasium

import pyacrl
from benchmarks import physical_envs, text
from benchmarks.results import Record, Row
from benchmarks.suite import Suite
from benchmarks.suites import seeds
from examples.envs import inventory, key_door
from pyacrl.envs.outline import outline_of
from pyacrl.general_preset import general_preset

SIDES = ("general", "defaults")


class Task(NamedTuple):
    env: Any
    steps: int = 200_000
    mode: str = "auto"
    episodes: int = 500
    needs: str = "gymnasium"
    is_greedy: bool = True  # where the view is partial, a policy may need its dice


def imported(module: str, name: str, *arguments: Any, **keywords: Any) -> Callable[[], Any]:
    return lambda: getattr(importlib.import_module(module), name)(*arguments, **keywords)


def compiled(make: Callable[[], Any], steps: int = 200_000, **others: Any) -> Task:
    return Task(make, steps, "jit", needs="numba", **others)


def pooled(env_id: str, steps: int = 200_000, episodes: int = 10) -> Task:
    return Task(env_id, steps, "envpool", episodes, "envpool")


def minatar(game: str) -> Task:
    make = imported("minatar.gym", "BaseEnv", game, use_minimal_action_set=True)
    return Task(lambda: gymnasium.wrappers.TimeLimit(make(), 2500), episodes=50, needs="minatar")


def popgym(name: str) -> Task:
    return Task(imported("popgym.envs", name), 100_000, episodes=200, needs="popgym")


SETS = {
    "tuned-on": {
        "CartPole": Task("CartPole-v1", 50_000),
        "Acrobot": Task("Acrobot-v1", 100_000),
        "Pendulum": Task("Pendulum-v1", 100_000),
        "FrozenLake": Task("FrozenLake-v1", 100_000),
        "Battery": compiled(physical_envs.Battery),
        "Furnace": compiled(physical_envs.Furnace, 100_000),
        "Docking": compiled(physical_envs.Docking),
        "Inventory": compiled(inventory.Inventory),
        "KeyDoor": compiled(key_door.make, is_greedy=False),
        "LunarLander": pooled("LunarLander-v3", episodes=30),
        "BipedalWalker": pooled("BipedalWalker-v3"),
        "Hopper": pooled("Hopper-v5"),
        "Ant": pooled("Ant-v5", episodes=5),
        "DoorKey-6x6": pooled("MiniGrid-DoorKey-6x6-v0", 150_000, 50),
        "Breakout": minatar("breakout"),
        "PositionOnlyCartPole": popgym("PositionOnlyCartPoleEasy"),
    },
    "held-out": {
        "Taxi": Task("Taxi-v4"),
        "FrozenLake8x8": Task("FrozenLake8x8-v1"),
        "Reservoir": compiled(physical_envs.Reservoir),
        "Dispatch": compiled(physical_envs.Dispatch),
        "LunarLanderContinuous": pooled("LunarLanderContinuous-v3", episodes=30),
        "Reacher": pooled("Reacher-v5", 100_000, 100),
        "InvertedDoublePendulum": pooled("InvertedDoublePendulum-v5", 100_000),
        "Walker2d": pooled("Walker2d-v5"),
        "LavaGap": pooled("MiniGrid-LavaGapS6-v0", 100_000, 100),
        "SpaceInvaders": minatar("space_invaders"),
        "HigherLower": popgym("HigherLowerEasy"),
    },
}
TASKS = {name: task for tasks in SETS.values() for name, task in tasks.items()}


def settings_for(task: Task, side: str) -> dict[str, Any]:
    """The general preset also for an id that has its own."""
    given = {"total_steps": task.steps, "vectorization_mode": task.mode}
    if side == "defaults":  # Stable-Baselines3's convolutions do not fit a small image
        return given | {"network": "mlp"}
    return general_preset("ppo", outline_of(task.env, task.mode, {}), given) | given


def train(task: Task, side: str, seed: int) -> Row:
    seeds.require(task.needs)
    agent = pyacrl.PPO(task.env, seed=seed, **seeds.ONE_CORE, **settings_for(task, side))
    return seeds.train_and_score(agent, task.episodes, deterministic=task.is_greedy)


def table(record: Record, *sets: str) -> str:
    cases, rows = seeds.by_case(record), []
    for name in (name for each in sets or SETS for name in SETS[each]):
        sides = [cases.get(f"{name}/{side}", []) for side in SIDES]
        if any(sides):
            scores = [seeds.scores(runs) for runs in sides]
            means = [seeds.figure(fmean(each)) if each else "" for each in scores]
            if all(scores) and means[0] != means[1]:
                best = int(fmean(scores[1]) > fmean(scores[0]))
                means[best] = f"**{means[best]}**"
            rows.append((name, f"{TASKS[name].steps:,}", *means, *map(seeds.figures, scores)))
    header = "Env", "Steps", "General preset", "Defaults", "Preset's seeds", "Defaults' seeds"
    return text.table(header, rows)


_CASES = {f"{name}/{s}": partial(train, task, s) for name, task in TASKS.items() for s in SIDES}
SUITES = [
    Suite(
        "scores-general",
        "the general preset beside the defaults, at equal steps",
        seeds.rows(_CASES, 3),
        {"table": table},
        group="scores",
        packages=("envpool", "minatar", "popgym"),
    )
]
