"""A run's progress: a bar on a terminal, or else a line now and then."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from rich.console import Console

_LINE_PERIOD = 10.0  # seconds


class Shown(Protocol):
    @property
    def steps(self) -> int: ...
    @property
    def evaluation(self) -> Any: ...
    def brief(self) -> str: ...


def plain_console() -> "Console":
    """It prints text as it is."""
    from rich.console import Console  # which --help does without

    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def figures(named: Mapping[str, float]) -> list[str]:
    """A success rate comes first. No name can steer the terminal."""
    items = sorted(named.items(), key=lambda item: "success" not in item[0])
    return [f"{name if name.isprintable() else ascii(name)} {x:.4g}" for name, x in items]


@contextlib.contextmanager
def showing(first: int, goal: int) -> Iterator[Callable[[Shown], None]]:
    """Gives the function to call with the metrics, and sums up at the end."""
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    console, latest, score = plain_console(), None, ""
    columns = BarColumn(), TextColumn("{task.description}", markup=False), TimeRemainingColumn()
    is_hidden = not console.is_terminal
    with Progress(*columns, console=console, refresh_per_second=4, disable=is_hidden) as bar:
        task = bar.add_task("starting", total=goal, completed=first)
        start = printed = time.perf_counter()

        def show(metrics: Shown) -> None:
            nonlocal printed, latest, score
            latest = metrics
            if metrics.evaluation is not None:
                score = f", last evaluation {metrics.evaluation.mean:.1f}"
            bar.update(task, completed=metrics.steps, description=metrics.brief() + score)
            if is_hidden and time.perf_counter() - printed > _LINE_PERIOD:
                printed = time.perf_counter()
                console.print(str(metrics))

        yield show
        seconds = time.perf_counter() - start
        if is_hidden and latest is not None:
            console.print(str(latest))
    steps = 0 if latest is None else latest.steps - first
    console.print(f"Trained {steps:,} steps in {seconds:.2f} s ({steps / seconds:,.0f} steps/s)")
