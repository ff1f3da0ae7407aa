"""How soon PPO solves an env beside its peers, with equal settings: in seconds, and in steps."""

import json
import math
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from statistics import fmean, median, pstdev
from typing import Any

from benchmarks import machine, text
from benchmarks.results import Record, Row
from benchmarks.suite import IncompleteError, Option, Suite
from benchmarks.suites import seeds
from benchmarks.workloads import Workload

WORKLOADS = {env: Workload(env, env, 8, 128, 10, 256) for env in ("CartPole-v1", "Acrobot-v1")}
# The module that must be installed, and the one in contenders/.
LIBRARIES = {
    "pyacrl": ("pyacrl", "with_pyacrl"),
    "Stable-Baselines3": ("stable_baselines3", "with_sb3"),
    "rejax": ("rejax", "with_rejax"),
}
ROLLOUTS_PER_CHECK = 4
EPISODES = 10
MOST_STEPS = 300_000


def greedy_return(envs: Any, choose: Callable[[Any], Any]) -> float:
    observations, _ = envs.reset(seed=1000)
    total, playing = 0.0, [True] * envs.num_envs
    while any(playing):
        observations, rewards, terminated, truncated, _ = envs.step(choose(observations))
        total += rewards[playing].sum()
        playing = list(playing & ~(terminated | truncated))
    return total / envs.num_envs


def _learner(library: str, workload: Workload, seed: int) -> Any:
    return import_module(f"benchmarks.contenders.{LIBRARIES[library][1]}").learner(workload, seed)


def solve(library: str, env_id: str, seed: int, started: float) -> Row | None:
    """Steps, seconds of training and seconds since `started`, with the checks' time left out."""
    if find_spec(LIBRARIES[library][0]) is None:
        return None
    workload = WORKLOADS[env_id]
    train, choose = _learner(library, workload, seed)
    set_up = time.time() - started

    import gymnasium

    envs = gymnasium.make_vec(env_id, EPISODES, vectorization_mode="sync")
    steps, training = 0, 0.0
    while steps < MOST_STEPS:
        start = time.perf_counter()
        train(ROLLOUTS_PER_CHECK)
        training += time.perf_counter() - start
        steps += ROLLOUTS_PER_CHECK * workload.steps
        if greedy_return(envs, choose) >= gymnasium.spec(env_id).reward_threshold:
            return {"steps": steps, "training": training, "total": set_up + training}
    return dict.fromkeys(("steps", "training", "total"), math.inf)


def race(env_id: str, options: Namespace) -> Row:
    """Each seed of each library has a process of its own, and the libraries take turns."""
    runs: dict[str, list[Any]] = {library: [] for library in LIBRARIES}
    for seed in range(options.seeds):
        for library, own in runs.items():
            python = options.jax_python if library == "rejax" else sys.executable
            command = [python, "-m", __name__, json.dumps([library, env_id, seed, time.time()])]
            output = subprocess.check_output(command, cwd=machine.ROOT)
            own.append(json.loads(output.splitlines()[-1]))
    row = {
        library: {name: median(run[name] for run in own) for name in own[0]}
        | {"solved": sum(math.isfinite(run["steps"]) for run in own), "seeds": len(own)}
        for library, own in runs.items()
        if all(own)
    }
    if absent := [library for library in LIBRARIES if library not in row]:
        raise IncompleteError(text.listed(absent), row, is_failure=False)
    return row


def jax_versions(options: Namespace) -> Row:
    ask = "import benchmarks.machine as m, json; print(json.dumps(m.versions('jax', 'rejax')))"
    answer = subprocess.check_output([options.jax_python, "-c", ask], cwd=machine.ROOT)
    return {"versions": json.loads(answer)}


def race_table(record: Record) -> str:
    def cells(result: Row) -> tuple[str, ...]:
        solved = f"{result['solved']} of {result['seeds']}"
        if result["steps"] is None:  # the median seed never got there
            return solved, "", "", ""
        times = f"{result['training']:.2f} s", f"{result['total']:.1f} s"
        return solved, f"{result['steps']:,.0f}", *times

    return text.table(
        ("Env", "Library", "Seeds solved", "Steps", "Training", "From process start"),
        (
            (env_id, library, *cells(row[library]))
            for env_id, row in record.items()
            for library in LIBRARIES
            if library in row
        ),
    )


def per_step(library: str, count: int, _: object, checks: int = 6) -> Row:
    """The mean greedy return on CartPole at each check, and its standard error."""
    seeds.require(LIBRARIES[library][0])
    import pyacrl

    workload, runs = WORKLOADS["CartPole-v1"], []
    envs = pyacrl.make_vec(workload.env_id, EPISODES)
    for seed in range(10, 10 + count):  # past those of the race
        train, choose = _learner(library, workload, seed)
        runs.append([])
        for _ in range(checks):
            train(ROLLOUTS_PER_CHECK)
            runs[-1].append(greedy_return(envs, choose))
    return {
        "seeds": count,
        "steps": [ROLLOUTS_PER_CHECK * workload.steps * (i + 1) for i in range(checks)],
        "means": [*map(fmean, zip(*runs, strict=True))],
        "errors": [pstdev(each) / count**0.5 for each in zip(*runs, strict=True)],
    }


def per_step_table(record: Record) -> str:
    steps = next(iter(record.values()))["steps"]
    return text.table(
        ("Steps", *(f"{each:,}" for each in steps)),
        (
            (
                f"{library}, {row['seeds']} seeds",
                *map("{:.0f} ± {:.0f}".format, row["means"], row["errors"]),
            )
            for library, row in record.items()
        ),
    )


def widest_gap(record: Record) -> str:
    """In standard errors of the difference."""
    ours, peer = (zip(row["means"], row["errors"], strict=True) for row in record.values())
    gaps = (abs(a - b) / math.hypot(x, y) for (a, x), (b, y) in zip(ours, peer, strict=True))
    return f"{max(gaps):.1f}"


SUITES = [
    Suite(
        "solve",
        "the time to a solved env, beside Stable-Baselines3 and rejax",
        {env_id: partial(race, env_id) for env_id in WORKLOADS},
        {"table": race_table},
        group="scores",
        options=[
            Option("seeds", 3, "how many seeds each library runs"),
            Option(
                "jax_python", sys.executable, "interpreter with JAX and rejax", is_recorded=False
            ),
        ],
        packages=("stable-baselines3",),
        facts=jax_versions,
    ),
    Suite(
        "scores-per-step",
        "greedy return against env steps, beside Stable-Baselines3",
        {
            name: partial(per_step, name, n)
            for name, n in (("pyacrl", 100), ("Stable-Baselines3", 20))
        },
        {"table": per_step_table, "widest-gap": widest_gap},
        group="scores",
        packages=("stable-baselines3",),
    ),
]

if __name__ == "__main__":
    print(json.dumps(solve(*json.loads(sys.argv[1]))))
