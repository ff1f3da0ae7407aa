"""What a suite is: rows that are measured, and views and charts that show what was recorded."""

import pkgutil
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, NamedTuple

from benchmarks import suites
from benchmarks.charts import Chart
from benchmarks.results import Record, Row


class IncompleteError(Exception):
    """A row that lacks a part. It is recorded, but never in the place of a whole one."""

    def __init__(self, why: str, row: Row, is_failure: bool) -> None:
        super().__init__(why)
        self.row, self.is_failure = row, is_failure


class Option(NamedTuple):
    """A flag of the command. Suites may share a name, each with a default of its own."""

    name: str
    default: Any  # which also gives the flag's type; a number must be positive
    help: str
    is_recorded: bool = True


@dataclass(frozen=True)
class Suite:
    name: str
    about: str
    rows: Mapping[str, Callable[[Namespace], Row]]  # each is given the suite's options
    views: Mapping[str, Callable[..., str]]  # each is given the Record, then the marker's words
    charts: Mapping[str, Callable[[Record], Chart]] = field(default_factory=dict)  # by file name
    group: str = "speed"  # a name for several suites at once
    file: str = "results.json"
    options: Sequence[Option] = ()
    packages: Sequence[str] = ()  # whose versions are recorded, beside those of machine.PACKAGES
    facts: Callable[[Namespace], dict[str, Any]] = lambda _: {}  # more of them, as a card's name
    around: Callable[[], AbstractContextManager[Any]] = nullcontext  # held while rows are measured


def all_suites() -> dict[str, Suite]:
    found: dict[str, Suite] = {}
    for module in pkgutil.iter_modules(suites.__path__):
        for suite in getattr(import_module(f"{suites.__name__}.{module.name}"), "SUITES", ()):
            if found.setdefault(suite.name, suite) is not suite:
                raise ValueError(f"two suites are named {suite.name}")
    return found
