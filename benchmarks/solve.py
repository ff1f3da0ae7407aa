"""Time to a solved env beside Stable-Baselines3 and rejax: equal settings, a process a seed."""

import argparse
import json
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from benchmarks.workloads import SOLVE, SUITES, Contender, Workload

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


def solve(contender: Contender, workload: Workload, seed: int, started: float) -> list[float]:
    """Steps, seconds of training and seconds since `started`, with the checks' time left out."""
    module = import_module(f"benchmarks.contenders.{contender.setup.split('.')[0]}")
    train, choose = module.learner(workload, seed)
    set_up = time.time() - started

    import gymnasium

    envs = gymnasium.make_vec(workload.env_id, EPISODES, vectorization_mode="sync")
    steps, training = 0, 0.0
    while steps < MOST_STEPS:
        start = time.perf_counter()
        train(ROLLOUTS_PER_CHECK)
        training += time.perf_counter() - start
        steps += ROLLOUTS_PER_CHECK * workload.steps
        if greedy_return(envs, choose) >= gymnasium.spec(workload.env_id).reward_threshold:
            return [steps, training, set_up + training]
    return [math.inf] * 3


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.solve", description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--jax-python", default=sys.executable, help="interpreter with rejax")
    parser.add_argument("--one", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    contenders = SUITES["ppo"].contenders
    if args.one:
        who, where, seed, started = args.one
        is_installed = all(map(find_spec, contenders[who].needs))
        print(json.dumps(is_installed and solve(contenders[who], SOLVE[where], seed, started)))
        return

    from benchmarks import report  # needs rich, which the JAX interpreter may lack

    table = report.table(
        "env", "library", "solved", "steps", "training, s", "from process start, s"
    )
    for where, workload in enumerate(SOLVE):
        runs: list[list[Any]] = [[] for _ in contenders]
        for seed in range(args.seeds):
            for who, contender in enumerate(contenders):
                python = args.jax_python if contender.jax else sys.executable
                job = json.dumps([who, where, seed, time.time()])
                output = subprocess.check_output([python, "-m", "benchmarks.solve", "--one", job])
                runs[who].append(json.loads(output.splitlines()[-1]))
        for contender, own in zip(contenders, runs, strict=True):
            if not all(own):
                table.add_row(workload.env_id, contender.name, "skipped: not installed")
                continue
            steps, training, total = map(statistics.median, zip(*own, strict=True))
            solved = f"{sum(math.isfinite(run[0]) for run in own)} of {len(own)}"
            cells = f"{steps:,.0f}", f"{training:.2f}", f"{total:.1f}"
            table.add_row(workload.env_id, contender.name, solved, *cells)
    report.console.print(table)


if __name__ == "__main__":
    main()
