"""The presets, trained on seeds that did not tune them, and scored on Gymnasium's own envs."""

import math
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from statistics import fmean, median
from typing import Any, NamedTuple

import gymnasium
import numpy as np

import pyacrl
from benchmarks import text
from benchmarks.charts import Chart
from benchmarks.results import Record, Row
from benchmarks.suite import Suite
from benchmarks.suites import seeds
from benchmarks.suites.seeds import figure
from pyacrl.config import CONFIGS
from pyacrl.presets import all_presets, preset

CURVE_POINTS = 100
MANY_SEEDS = 200
COLOURS = {"PPO": "C0", "A2C": "C1", "TRPO": "C2", "A3C": "C3", "NPG": "C4", "VPG": "C5"}


class Family(NamedTuple):
    targets: dict[str, float]  # the score that the median seed must reach, by env
    seeds: int = 5
    episodes: int = 100
    needs: tuple[str, ...] = ()
    judges_training: bool = False  # the seeds' mean training return must reach the target too
    also_on_tuning_seeds: tuple[str, ...] = ()


CLASSIC = Family(
    {
        "CartPole-v1": 475,
        "Acrobot-v1": -90,
        "Pendulum-v1": -200,
        "MountainCar-v0": -115,
        "MountainCarContinuous-v0": 90,
    }
)
TABULAR = Family({"FrozenLake-v1": 0.7, "CliffWalking-v1": -13}, episodes=1000)
BOX2D = Family({"LunarLander-v3": 200}, needs=("Box2D",))
MUJOCO = Family(
    {"HalfCheetah-v5": 1443, "Hopper-v5": 2383, "Walker2d-v5": 2288},  # CleanRL's, on v4
    seeds=3,
    episodes=20,
    needs=("mujoco",),
    judges_training=True,
    also_on_tuning_seeds=("Hopper-v5/PPO",),
)
# The best score of A2C, PPO or TRPO in RL Baselines3 Zoo's benchmark.md, and that run's steps.
ZOO = {
    "Acrobot-v1": (-73.5, "PPO", 1_000_000),
    "Pendulum-v1": (-163.0, "A2C", 1_000_000),
    "MountainCar-v0": (-107.3, "TRPO", 100_000),
    "MountainCarContinuous-v0": (92.5, "TRPO", 50_000),
}
ZOO_MUJOCO = {"HalfCheetah-v5": 5819, "Hopper-v5": 3618, "Walker2d-v5": 4933}


def _agent(algorithm: str, env_id: str, seed: int) -> Any:
    return getattr(pyacrl, algorithm.upper()).from_preset(env_id, seed=seed, **seeds.ONE_CORE)


def _score(agent: Any, env_id: str, episodes: int) -> float:
    limit = gymnasium.spec(env_id).max_episode_steps or 1000  # a greedy walk may never end
    with closing(gymnasium.make_vec(env_id, 20, "sync", max_episode_steps=limit)) as envs:
        return float(agent.evaluate(episodes, envs).mean)


def train(family: Family, algorithm: str, env_id: str, seed: int) -> Row:
    """The curve has the steps, and the mean return of the latest training episodes."""
    seeds.require(*family.needs)
    history: list[tuple[int, float]] = []
    with closing(_agent(algorithm, env_id, seed)) as agent:
        agent.learn(callback=lambda m: history.append((m.steps, m.episode_return)))
        score = _score(agent, env_id, family.episodes)
    known = [point for point in history if math.isfinite(point[1])]
    curve = known[:: -math.ceil(len(history) / CURVE_POINTS)][::-1]
    return {
        "score": score,
        "settings": preset(algorithm, env_id),
        "curve": [*zip(*curve, strict=True)],
    }


def many_seeds(_: object) -> Row:
    """A seed that drops the pole in one of 20 episodes gets a closer look."""
    short = []
    for seed in range(seeds.FIRST_SEED, seeds.FIRST_SEED + MANY_SEEDS):
        with closing(_agent("ppo", "CartPole-v1", seed)) as agent:
            if _score(agent.learn(), "CartPole-v1", 20) < 500:
                short.append(_score(agent, "CartPole-v1", 1000))
    return {"seeds": MANY_SEEDS, "short": short}


def cells(record: Record) -> list[tuple[str, str, list[Row]]]:
    """The env, the trainer and the runs of each preset."""
    cases = ((case.partition("/"), runs) for case, runs in seeds.by_case(record).items())
    return [(env_id, trainer, runs) for (env_id, _, trainer), runs in cases]


def training_mean(runs: Sequence[Row]) -> float:
    """Of the runs whose curves were recorded."""
    return fmean(run["curve"][1][-1] for run in runs if "curve" in run)


def is_missed(family: Family, env_id: str, runs: Sequence[Row]) -> bool:
    judged = [median(seeds.scores(runs)), *[training_mean(runs)] * family.judges_training]
    return any(each < family.targets[env_id] for each in judged)


def table(family: Family, record: Record) -> str:
    return text.table(
        ("Env", "Trainer", "Steps", "Median score", "Target", "Each seed", "Training return"),
        (
            (
                env_id,
                trainer,
                f"{runs[0]['settings']['total_steps']:,}",
                figure(median(seeds.scores(runs))),
                f"{family.targets[env_id]:,}" + " (missed)" * is_missed(family, env_id, runs),
                seeds.figures(seeds.scores(runs)),
                figure(training_mean(runs)),
            )
            for env_id, trainer, runs in cells(record)
        ),
    )


def beside_zoo(record: Record) -> str:
    rows = []
    for env_id, (best, whose, steps) in ZOO.items():
        ours = {t: median(seeds.scores(runs)) for env, t, runs in cells(record) if env == env_id}
        above = text.listed(trainer for trainer, score in ours.items() if score > best)
        others = text.listed(trainer for trainer, score in ours.items() if score <= best)
        rows.append((env_id, f"{best} ({whose})", f"{steps:,}", above or "none", others or "none"))
    return text.table(("Env", "Zoo's best", "Its steps", "Ours above it", "Ours below it"), rows)


def mujoco_beside_zoo(record: Record) -> str:
    rows = []
    for env_id, _, runs in cells(record):
        ours, best = median(seeds.scores(runs)), ZOO_MUJOCO[env_id]
        ahead = "pyacrl" if ours > best else "**the Zoo**"
        rows.append(
            (env_id, figure(ours), f"{best:,}", ahead, len(runs), seeds.commits(record, runs))
        )
    header = "Env", "Our median", "Zoo's best", "Ahead", "Our seeds", "Measured at commit"
    return text.table(header, rows)


def reliability(record: Record) -> str:
    count, short = record["CartPole-v1"]["seeds"], record["CartPole-v1"]["short"]
    said = f"{count - len(short)} of {count} seeds score a perfect 500 over 20 episodes."
    others = f" Over 1,000 episodes the others score {text.listed(map(figure, short))}."
    return said + others * bool(short)


def draw(figure: Any, panels: dict[str, Any]) -> None:
    """The median seed's training return, in a band from the worst seed to the best."""
    from matplotlib.ticker import EngFormatter

    columns = min(len(panels), 3)
    rows, lines = math.ceil(len(panels) / columns), {}
    figure.set_size_inches(max(3.1 * columns, 6.4), 2.9 * rows + 0.8 * (columns == 1))
    for place, (env_id, panel) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place)
        for trainer, curves in panel["curves"].items():
            steps = max((curve[0] for curve in curves), key=min)  # where every seed has a return
            low, middle, high = np.percentile(
                [np.interp(steps, *c) for c in curves], (0, 50, 100), 0
            )
            colour = COLOURS.get(trainer, "C6")
            style = {"linestyle": (0, (2, 2)), "zorder": 3} if trainer == "NPG" else {}  # on TRPO's
            (lines[trainer],) = axes.plot(steps, middle, color=colour, **style)
            axes.fill_between(steps, low, high, color=colour, alpha=0.15, linewidth=0)
        target = axes.axhline(panel["target"], color="0.4", linestyle=":", linewidth=1)
        axes.set(
            title=env_id,
            xlabel="env steps",
            ylabel="training return" * (place % columns == 1 % columns),
        )
        axes.set_xscale("log" if len(panels) > 1 and len(panel["curves"]) > 1 else "linear")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
    lines["target"] = target
    if len(panels) == 1:  # it is shown where no caption explains it
        axes.set_title(f"{env_id}: the median of {len(curves)} seeds, and their range")
    if len(panels) % columns:  # the empty panel has room for it
        figure.legend(
            lines.values(), lines, loc="center", bbox_to_anchor=(0.86, 0.27), frameon=False
        )
    else:
        axes.legend(lines.values(), lines, loc="lower right", frameon=False)


def chart(family: Family, record: Record, only: Sequence[str] = ()) -> Chart:
    panels: dict[str, Any] = {}
    for env_id, trainer, runs in cells(record):
        curves = [run["curve"] for run in runs if "curve" in run]
        if curves and (not only or f"{env_id}/{trainer}" in only):
            panel = panels.setdefault(env_id, {"target": family.targets[env_id], "curves": {}})
            panel["curves"][trainer] = curves
    return Chart(draw, panels)


def suite(name: str, about: str, family: Family, views: Any = (), charts: Any = ()) -> Suite:
    cases = {
        f"{env_id}/{algorithm.upper()}": partial(train, family, algorithm, env_id)
        for env_id in family.targets
        for algorithm in CONFIGS
        if env_id in all_presets()[algorithm]
    }
    views = {"table": partial(table, family), **dict(views)}
    rows = seeds.rows(cases, family.seeds)
    rows |= seeds.rows({case: cases[case] for case in family.also_on_tuning_seeds}, 2, first=0)
    return Suite(name, about, rows, views, dict(charts), group="scores", packages=family.needs)


_IN_README = [f"CartPole-v1/{trainer}" for trainer in ("PPO", "A2C", "TRPO")]
SUITES = [
    suite(
        "scores-classic",
        "the presets on the classic control envs",
        CLASSIC,
        {"zoo": beside_zoo},
        {
            "scores_classic.png": partial(chart, CLASSIC),
            "learning_curve.png": partial(chart, CLASSIC, only=_IN_README),
        },
    ),
    Suite(
        "scores-many-seeds",
        f"how many of {MANY_SEEDS} seeds solve CartPole with PPO's preset",
        {"CartPole-v1": many_seeds},
        {"sentence": reliability},
        group="scores",
    ),
    suite("scores-tabular", "the presets on FrozenLake and CliffWalking", TABULAR),
    suite("scores-box2d", "the preset on LunarLander", BOX2D),
    suite(
        "scores-mujoco",
        "the presets on HalfCheetah, Hopper and Walker2d",
        MUJOCO,
        {"zoo": mujoco_beside_zoo},
        {"scores_mujoco.png": partial(chart, MUJOCO)},
    ),
]
