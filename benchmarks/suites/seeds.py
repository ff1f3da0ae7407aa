"""What the score suites share. Most have a row for every run, named CASE/SEED."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from importlib.util import find_spec
from typing import Any

from benchmarks import text
from benchmarks.results import Record, Row
from benchmarks.timing import NotInstalledError

FIRST_SEED = 100  # tuning uses 0 to 9
ONE_CORE: dict[str, Any] = {"device": "cpu", "threads": 1}


def rows(
    cases: Mapping[str, Callable[[int], Row]], count: int, first: int = FIRST_SEED
) -> dict[str, Callable[..., Row]]:
    """Seed by seed, so that a suite which is stopped early has treated its cases alike."""
    return {
        f"{case}/{seed}": lambda _, run=run, seed=seed: run(seed)
        for seed in range(first, first + count)
        for case, run in cases.items()
    }


def by_case(record: Record) -> dict[str, list[Row]]:
    cases: dict[str, list[Row]] = {}
    for name, row in record.items():
        cases.setdefault(name.rpartition("/")[0], []).append(row)
    return cases


def require(*modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise NotInstalledError(module)


def train_and_score(agent: Any, episodes: int, **options: Any) -> Row:
    with closing(agent):
        return {"score": agent.learn().evaluate(episodes, **options).mean}


def scores(runs: Iterable[Row]) -> list[float]:
    return [run["score"] for run in runs]


def figure(value: float) -> str:
    if abs(value) >= 10_000:
        return "-" * (value < 0) + text.rate(abs(value))
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def figures(values: Iterable[float]) -> str:
    """Commas would run into those of the thousands."""
    return " / ".join(map(figure, values))


def commits(record: Record, runs: Iterable[Row]) -> str:
    return text.listed(f"`{record.runs[run['run']]['commit']}`" for run in runs)
