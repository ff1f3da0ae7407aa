"""Train the presets on seeds that were not used to tune them, and score them on Gymnasium's envs.

Writes each suite's table and learning curves, and one JSON file a run.
"""

import argparse
import dataclasses
import json
import math
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from matplotlib.figure import Figure

import pyacrl
from pyacrl.config import CONFIGS
from pyacrl.presets import all_presets, preset

FIRST_SEED = 100  # tuning uses 0 to 9
CURVE_POINTS = 100


class Suite(NamedTuple):
    targets: dict[str, float]  # the score that the median seed must reach, by env
    seeds: int = 5
    episodes: int = 100
    judges_training: bool = False  # the seeds' mean training return must reach the target too


SUITES = {
    "classic": Suite(
        {
            "CartPole-v1": 475,
            "Acrobot-v1": -90,
            "Pendulum-v1": -200,
            "MountainCar-v0": -115,
            "MountainCarContinuous-v0": 90,
        }
    ),
    "tabular": Suite({"FrozenLake-v1": 0.7, "CliffWalking-v1": -13}, episodes=1000),
    "box2d": Suite({"LunarLander-v3": 200}),
    "mujoco": Suite(
        {"HalfCheetah-v5": 1443, "Hopper-v5": 2383, "Walker2d-v5": 2288},  # CleanRL's, on v4
        seeds=3,
        episodes=20,
        judges_training=True,
    ),
}


@dataclasses.dataclass
class Run:
    algorithm: str
    env_id: str
    seed: int
    settings: dict[str, Any]
    score: float
    cpu_seconds: float
    curve: list[tuple[int, float]]  # steps, and the mean return of the latest training episodes


def train(algorithm: str, env_id: str, seed: int, episodes: int) -> Run:
    trainer = getattr(pyacrl, algorithm.upper())
    history: list[tuple[int, float]] = []
    with closing(trainer.from_preset(env_id, seed=seed, device="cpu", threads=1)) as agent:
        start = time.process_time()
        agent.learn(callback=lambda m: history.append((m.steps, m.episode_return)))
        seconds = time.process_time() - start
        limit = gymnasium.spec(env_id).max_episode_steps or 1000  # a greedy walk may never end
        with closing(gymnasium.make_vec(env_id, 20, "sync", max_episode_steps=limit)) as envs:
            score = agent.evaluate(episodes, envs).mean
    known = [point for point in history if math.isfinite(point[1])]
    curve = known[:: -math.ceil(len(history) / CURVE_POINTS)][::-1]
    return Run(algorithm, env_id, seed, preset(algorithm, env_id), score, seconds, curve)


def run_once(
    algorithm: str, env_id: str, seed: int, episodes: int, args: argparse.Namespace
) -> Run:
    path = args.out / f"{algorithm}-{env_id}-{seed}.json"
    if args.resume and path.exists():
        run = Run(**json.loads(path.read_text()))
        if run.settings == preset(algorithm, env_id):
            return run
    run = train(algorithm, env_id, seed, episodes)
    path.write_text(json.dumps(dataclasses.asdict(run)))
    print(f"{path.stem}: {run.score:.2f} in {run.cpu_seconds:.1f} s", file=sys.stderr)
    return run


def table(cells: Sequence[Sequence[Run]], suite: Suite) -> str:
    """Markdown, with one row for the seeds of each preset."""
    rows = [
        "| Env | Trainer | Median | Target | Each seed | Training mean | Steps | CPU seconds |",
        "|---|---|--:|--:|---|--:|--:|--:|",
    ]
    for runs in cells:
        first, target = runs[0], suite.targets[runs[0].env_id]
        digits = 2 if abs(target) < 1 else 1
        columns = (
            first.env_id,
            first.algorithm.upper(),
            f"{median_score(runs):.{digits}f}",
            f"{target}" + " (missed)" * is_missed(runs, suite),
            ", ".join(f"{run.score:.{digits}f}" for run in runs),
            f"{training_mean(runs):.{digits}f}",
            f"{first.settings['total_steps']:,}",
            f"{median(run.cpu_seconds for run in runs):.1f}",
        )
        rows.append(f"| {' | '.join(columns)} |")
    return "\n".join(rows) + "\n"


def median_score(runs: Sequence[Run]) -> float:
    return median(run.score for run in runs)


def training_mean(runs: Sequence[Run]) -> float:
    return fmean(run.curve[-1][1] for run in runs)


def is_missed(runs: Sequence[Run], suite: Suite) -> bool:
    target = suite.targets[runs[0].env_id]
    return median_score(runs) < target or (suite.judges_training and training_mean(runs) < target)


def plot(cells: Sequence[Sequence[Run]], targets: dict[str, float], path: Path) -> None:
    """The median seed's training return, in a band from the worst seed to the best."""
    env_ids = list(dict.fromkeys(runs[0].env_id for runs in cells))
    columns = min(len(env_ids), 3)
    rows = math.ceil(len(env_ids) / columns)
    figure = Figure(figsize=(3.6 * columns, 3 * rows), layout="constrained")
    panels = {env_id: figure.add_subplot(rows, columns, i + 1) for i, env_id in enumerate(env_ids)}
    for runs in cells:
        algorithm, axes = runs[0].algorithm, panels[runs[0].env_id]
        curves = [np.array(run.curve).T for run in runs]
        steps = max((curve[0] for curve in curves), key=min)  # where every seed has a return
        low, middle, high = np.percentile([np.interp(steps, *c) for c in curves], (0, 50, 100), 0)
        color = f"C{list(CONFIGS).index(algorithm)}"
        axes.plot(steps, middle, color=color, label=algorithm.upper())
        axes.fill_between(steps, low, high, color=color, alpha=0.15, linewidth=0)
    for env_id, axes in panels.items():
        axes.set(title=env_id, xlabel="steps", ylabel="training return")
        axes.set_xscale("log" if len(axes.lines) > 1 else "linear")
        axes.axhline(targets[env_id], color="0.4", linestyle=":", linewidth=1)
        axes.legend(fontsize=7)
    figure.savefig(path, dpi=80)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scores", description=__doc__)
    add = parser.add_argument
    add("suite", nargs="?", choices=SUITES, default="classic", help="default: classic")
    add("--algos", nargs="+", choices=CONFIGS, default=list(CONFIGS), help="only these")
    add("--envs", nargs="+", metavar="ID", help="only these")
    add("--seeds", nargs="+", type=int, metavar="N", help=f"default: from {FIRST_SEED} up")
    add("--out", type=Path, default=Path("runs/scores"), help="default: runs/scores")
    add("--resume", action="store_true", help="keep the runs in --out whose preset is unchanged")
    args = parser.parse_args(argv)

    suite = SUITES[args.suite]
    args.seeds = args.seeds or range(FIRST_SEED, FIRST_SEED + suite.seeds)
    if min(args.seeds) < 0:
        parser.error("--seeds must not be negative")
    if unknown := set(args.envs or ()) - set(suite.targets):
        parser.error(f"no env {', '.join(sorted(unknown))}; choose from {', '.join(suite.targets)}")
    args.presets = [
        (algorithm, env_id)
        for env_id in args.envs or suite.targets
        for algorithm in args.algos
        if env_id in all_presets()[algorithm]
    ]
    if not args.presets:
        parser.error("those trainers have no preset for those envs")
    return args


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if a preset misses its target."""
    args = parse(argv)
    suite = SUITES[args.suite]
    args.out.mkdir(parents=True, exist_ok=True)
    cells = [
        [run_once(*cell, seed, suite.episodes, args) for seed in args.seeds]
        for cell in args.presets
    ]
    print(text := table(cells, suite))
    (args.out / f"{args.suite}.md").write_text(text)
    plot(cells, suite.targets, args.out / f"{args.suite}.png")
    return int(any(is_missed(runs, suite) for runs in cells))


if __name__ == "__main__":
    sys.exit(main())
