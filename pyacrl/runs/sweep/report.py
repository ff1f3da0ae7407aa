"""A sweep's trials as lines, a table and a plot."""

import csv
import io
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pyacrl import extras

if TYPE_CHECKING:
    from pyacrl.runs.sweep.study import Result


def best_of(results: Sequence["Result"]) -> "Result | None":
    """Of equals, the first to be asked for, so that a tie keeps the starting settings."""
    complete = [result for result in results if result.score is not None]
    return max(complete, key=lambda result: (result.score, -result.number), default=None)


def describe_settings(settings: dict[str, Any]) -> str:
    return " ".join(f"{k}={v:.3g}" if type(v) is float else f"{k}={v}" for k, v in settings.items())


def describe_trial(result: "Result", results: Sequence["Result"]) -> str:
    verdict = result.state if result.score is None else f"{result.score:.5g}"
    verdict += ", the best so far" * (result == best_of(results))
    error = f"\n  {result.error.splitlines()[0]}" if result.error else ""
    return f"Trial {result.number}: {verdict} ({describe_settings(result.settings)}){error}"


def table(results: Sequence["Result"], names: Sequence[str]) -> bytes:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["trial", "state", "score", "seconds", *names, "error"])
    for number, state, score, seconds, settings, error in results:
        writer.writerow([number, state, score, f"{seconds:.2f}", *map(settings.get, names), error])
    return text.getvalue().encode()


def plot(results: Sequence["Result"], title: str) -> bytes:
    """A PNG of score against time."""
    figure = extras.require("matplotlib.figure", "sweep").Figure(
        (6.4, 4.4), 150, layout="constrained"
    )
    axes, last = figure.add_subplot(), results[-1].seconds
    unit, size = (
        ("hours", 3600) if last > 7200 else ("minutes", 60) if last > 180 else ("seconds", 1)
    )
    times = [result.seconds / size for result in results if result.score is not None]
    scores = [result.score for result in results if result.score is not None]
    best = [*itertools.accumulate(scores, max)]
    axes.plot(times, scores, "o", markersize=4, alpha=0.6, label="a trial")
    axes.step([*times, last / size], [*best, best[-1]], where="post", label="the best so far")
    if ended := [result.seconds / size for result in results if result.score is None]:
        floor = {"transform": axes.get_xaxis_transform(), "color": "grey"}
        axes.plot(ended, [0.02] * len(ended), "|", label="pruned or failed", **floor)
    axes.set_title(title, loc="left", parse_math=False)
    axes.set(xlabel=unit, ylabel="greedy return, mean of a trial's seeds", xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(picture := io.BytesIO(), format="png")
    return picture.getvalue()
