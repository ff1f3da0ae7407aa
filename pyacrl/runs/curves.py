"""Learning curves: a panel for each env, and a line for each set of runs that differ by seed."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pyacrl import checks, extras
from pyacrl.records.folder import CONFIG, METRICS, read_starts
from pyacrl.records.logs import read_curve, read_names
from pyacrl.runs import statistics
from pyacrl.runs.job import Job, read_values

_WITHOUT_EFFECT = ("seed", "threads", "verbose")  # on what a run learns
_DASHES = ("-", "--", ":", "-.")  # one for each round of the ten colours


class Group(NamedTuple):
    settings: dict[str, Any]
    curves: dict[Any, Any]  # by seed: [rows, 2] of steps and values
    folder: Path


def find_groups(folders: Sequence[Path], metric: str) -> list[Group]:
    """Of the runs in or under `folders`. A seed that was run twice counts once."""
    groups: dict[str, Group] = {}
    known: dict[str, None] = {}
    for folder in folders:
        runs = sorted(
            path.parent for path in folder.rglob(METRICS) if path.with_name(CONFIG).exists()
        )
        if not runs:
            raise FileNotFoundError(f"there is no run in {folder}")
        for run in runs:
            job = Job.from_values(read_values(run / CONFIG) | {"preset": False})
            first = next(iter(read_starts(run)), {})
            values: dict[str, Any] = {"env": job.env or str(first.get("env")), "algo": job.algo}
            values |= {"code": "+".join(first.get("code", ())) or None}
            values |= {"forked_from": first.get("forked_from")} | dataclasses.asdict(job.settings)
            settings = {k: v for k, v in values.items() if k not in _WITHOUT_EFFECT}
            known |= dict.fromkeys(names := read_names(run))
            column = next((x for x in _columns_for(metric) if x in names), None)
            if column is not None and (curve := read_curve(run, column)):
                home = run.parent if run.name == f"seed-{values['seed']}" else run
                curves = groups.setdefault(repr(settings), Group(settings, {}, home)).curves
                if len(curve) > len(curves.get(values["seed"], ())):
                    curves[values["seed"]] = np.array(curve)
    if known and known.keys().isdisjoint(_columns_for(metric)):
        checks.choice("metric", metric, known)
    if not groups:
        raise ValueError(f"none of these runs has logged a value of {metric}")
    return list(groups.values())


def _columns_for(metric: str) -> list[str]:
    """Not every run need have one of them: an env's numbers come with the episodes that do."""
    return [metric, f"info/{metric}", f"logged/{metric}"]


def draw(groups: Sequence[Group], metric: str) -> Any:
    """A matplotlib figure."""
    figures, ticker = (extras.require(f"matplotlib.{x}", "plot") for x in ("figure", "ticker"))
    envs = list(dict.fromkeys(group.settings["env"] for group in groups))
    columns = math.ceil(math.sqrt(len(envs)))
    rows = math.ceil(len(envs) / columns)
    figure = figures.Figure((6.4 * columns, 4.4 * rows), dpi=150, layout="constrained")
    labels: dict[str, int] = {}  # so that a label has one colour in every panel
    for index, env in enumerate(envs):
        axes = figure.add_subplot(rows, columns, index + 1)
        here, lines = [group for group in groups if group.settings["env"] == env], {}
        for group in here:
            label = _label(group, here)
            dashes, colour = divmod(labels.setdefault(label, len(labels)), 10)
            count = len(group.curves)
            label += f" ({count} seeds)" if count > 1 else ""
            lines[_draw_group(axes, group, f"C{colour}", _DASHES[dashes % 4])] = label
        axes.set_title(env, loc="left", parse_math=False)
        if axes.collections:
            axes.set_title("mean and its 95% interval", loc="right", size="small", color="grey")
        axes.set(xlabel="env steps", xlim=(0, None))
        axes.set_ylabel(metric.replace("_", " "), parse_math=False)
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        below = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.15), "frameon": False}
        across = max(70 // (max(map(len, lines.values())) + 6), 1)
        for text in axes.legend(lines, lines.values(), ncols=across, **below).get_texts():
            text.set_parse_math(False)
    return figure


def _draw_group(axes: Any, group: Group, colour: str, dashes: str) -> Any:
    """Each step shows the seeds that have a value there, so a short run cuts no other short."""
    curves = [curve.T for curve in group.curves.values()]
    steps = np.unique(np.concatenate([x for x, _ in curves]))
    values = np.array([np.interp(steps, x, y, np.nan, np.nan) for x, y in curves])
    mean = np.nanmean(values, 0)
    if len(curves) > 1:
        low, high = mean.copy(), mean.copy()
        patterns, which = np.unique(~np.isnan(values), axis=1, return_inverse=True)
        for i, present in enumerate(patterns.T):
            if present.sum() > 1:
                at = which.reshape(-1) == i
                known = values[present][:, at]
                half = statistics.margin(known)
                low[at] = np.maximum(mean[at] - half, known.min(0))
                high[at] = np.minimum(mean[at] + half, known.max(0))
        axes.fill_between(steps, low, high, color=colour, alpha=0.2, linewidth=0)
    return axes.plot(steps, mean, dashes, color=colour, marker="o" if len(steps) == 1 else "")[0]


def _label(group: Group, panel: Sequence[Group]) -> str:
    """The algorithm, and whatever tells it from other runs of the same one."""
    own = group.settings
    peers = [other.settings for other in panel if other.settings["algo"] == own["algo"]]
    differing = [f"{k}={v}" for k, v in own.items() if any(peer[k] != v for peer in peers)]
    return " ".join(
        [own["algo"].upper(), *(differing if len(differing) < 3 else [str(group.folder)])]
    )
