"""Figures and tables as Markdown."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_FIGURE = re.compile(r"\**[-+\u2212]?[\d,.]+ ?(k|M|G|\u00d7|%|s|ms|µs|MiB|± [\d,.]+)?\**")
TIMES = "\u00d7"


def number(value: float, digits: int = 3) -> str:
    """To that many significant digits, but with all of those before the point."""
    exponent = int(f"{value:.{digits - 1}e}".partition("e")[2])
    return f"{value:,.{max(digits - 1 - exponent, 0)}f}"


def _scaled(value: float, units: Mapping[str, float]) -> str:
    rounded = float(f"{value:.3g}")
    unit = next((unit for unit, size in units.items() if rounded >= size), [*units][-1])
    return number(value / units[unit]) + unit


def rate(per_second: float) -> str:
    return _scaled(per_second, {"G": 1e9, "M": 1e6, "k": 1e3, "": 1})


def duration(seconds: float) -> str:
    return _scaled(seconds, {" s": 1, " ms": 1e-3, " µs": 1e-6})


def size(count: float) -> str:
    return f"{number(count / 2**20, 2)} MiB"


def times(ratio: float) -> str:
    return number(ratio, 2) + TIMES


def span(figures: Sequence[float], digits: int = 2) -> str:
    """The least and the greatest, as in "3.5 to 5.2"."""
    return " to ".join(dict.fromkeys(number(pick(figures), digits) for pick in (min, max)))


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Columns of figures are set to the right."""
    body = [[str(cell) for cell in row] for row in rows]
    columns = list(zip(header, *body, strict=True))
    rule = ["--:" if _holds_figures(column[1:]) else "---" for column in columns]
    lines = [[" ".join(c.split()).replace("|", r"\|") for c in row] for row in (header, *body)]
    first, *others = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([first, f"|{'|'.join(rule)}|", *others])


def _holds_figures(cells: Sequence[str]) -> bool:
    return 2 * sum(bool(_FIGURE.fullmatch(cell)) for cell in cells) > sum(map(bool, cells))


def listed(words: Iterable[str]) -> str:
    *others, last = [*dict.fromkeys(words)] or [""]
    return f"{', '.join(others)} and {last}" if others else last


def machine(runs: Iterable[Mapping[str, Any]]) -> str:
    """As in "2 cores of an AMD EPYC (Zen 5)"."""
    return listed(
        f"{run['card']} with {_cores(run)}" if "card" in run else _cores(run) for run in runs
    )


def _cores(run: Mapping[str, Any]) -> str:
    return f"{run['cores']} core{'s' * (run['cores'] != 1)} of {run['cpu']}"


def provenance(runs: Iterable[Mapping[str, Any]]) -> str:
    """Where, when and with what, as sentences."""
    runs = list(runs)
    versions = sorted(
        {f"{name} {each}" for run in runs for name, each in run["versions"].items()}, key=str.lower
    )
    commits = listed(f"`{run['commit']}`" for run in runs)
    dates = listed(sorted(run["date"] for run in runs))
    return f"Measured on {machine(runs)}, on {dates}, at commit {commits}, with {listed(versions)}."
