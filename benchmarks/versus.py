"""A suite whose rows each time a few contenders in turn, and the tables and figures of one."""

import os
import shutil
import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from benchmarks import machine, text
from benchmarks.results import Record, ResultsError, Row
from benchmarks.suite import IncompleteError, Option, Suite
from benchmarks.timing import Result, WorkerError, compare, recording_failure
from benchmarks.worker import Way, Worker

SECONDS = Option("seconds", 0.2, "length of one turn")
REPEATS = Option("repeats", 5, "timed turns of each contender")
JAX_PYTHON = Option("jax_python", sys.executable, "an interpreter with rejax", is_recorded=False)

SB3 = "Stable-Baselines3"
PEERS = (SB3, "rejax", "RLtools", "JAX", "EnvPool", "Gymnasium", "Stock", "Peer")
FASTEST = "fastest"  # stands for a row's fastest peer
THREADS = {machine.core_count(): "all threads", 1: "one thread"}  # one entry on one core
Ways = Way | Mapping[str, Way]  # a contender with several takes the fastest


def way(setup: str, *args: Any, needs: Sequence[str] = (), **kwargs: Any) -> Way:
    return Way(setup, args, kwargs, tuple(needs))


def on_any_threads(ways: Ways) -> dict[str, Way]:
    """On one of torch's threads, which small networks often prefer, and on all."""
    return {
        ", ".join(filter(None, (name, threads))): replace(each, torch_threads=count)
        for name, each in _named(ways).items()
        for count, threads in THREADS.items()
    }


def sb3(setup: str, *args: Any, needs: Sequence[str] = (), **kwargs: Any) -> dict[str, Way]:
    return on_any_threads(way(f"with_sb3.{setup}", *args, needs=("sb3_contrib", *needs), **kwargs))


def in_jax(setup: str, *args: Any, needs: Sequence[str] = ("jax", "optax")) -> dict[str, Way]:
    """On one core, where XLA hands nothing between threads, and on all."""
    each = Way(setup, args, needs=tuple(needs), jax=True)
    return {name: replace(each, one_core=count == 1) for count, name in THREADS.items()}


def _named(ways: Ways) -> Mapping[str, Way]:
    return {"": ways} if isinstance(ways, Way) else ways


@dataclass(frozen=True)
class Case:
    cells: Mapping[str, str]  # what the table says of it, by column
    contenders: Mapping[str, Ways]
    steps: int | None = None  # env steps in a unit of work; None for the time of a call
    goals: Sequence[tuple[str, str, float]] = ()  # this one, over that one, by at least so much
    is_fresh: bool = False  # each way has a new process, so that its peak memory is its own
    prime: Way | None = None  # run first, to load libraries; then only added memory is counted
    once: Mapping[str, Way] = field(default_factory=dict)  # too long to warm up or to repeat
    notes: Mapping[str, Any] = field(default_factory=dict)  # recorded as they are


def seconds_of(row: Row, who: str) -> float | None:
    names = PEERS if who == FASTEST else [who]
    return min((row["seconds"][name] for name in names if name in row["seconds"]), default=None)


def ratio_of(row: Row, who: str, other: str) -> float | None:
    """How many times as fast as the other."""
    own, theirs = seconds_of(row, who), seconds_of(row, other)
    return theirs / own if own and theirs else None


def value_of(row: Row, who: str) -> str:
    if (seconds := seconds_of(row, who)) is None:
        return ""
    return text.rate(row["steps"] / seconds) if "steps" in row else text.duration(seconds)


def ratio(who: str, other: str) -> Callable[[Row], str]:
    """A column of a table."""
    return lambda row: text.times(each) if (each := ratio_of(row, who, other)) else ""


def memory(who: str) -> Callable[[Row], str]:
    """A column of a table."""
    return lambda row: text.size(row["memory"][who]) if who in row.get("memory", ()) else ""


class _Workers:
    """Kept from row to row, since importing a library takes longer than timing it."""

    def __init__(self) -> None:
        self._workers: dict[object, Worker] = {}

    def get(self, key: object, python: str) -> Worker:
        if key in self._workers and not self._workers[key].is_alive:
            self._workers.pop(key).close()
        if key not in self._workers:
            self._workers[key] = Worker(python)
        return self._workers[key]

    def clear(self) -> None:
        for worker in self._workers.values():
            with suppress(WorkerError):  # already reported, and `get` replaces it
                worker.ask("clear")

    def close(self) -> None:
        with ThreadPoolExecutor() as pool:
            list(pool.map(Worker.close, self._workers.values()))
        self._workers.clear()


def jax_python(options: Namespace) -> str:
    if (found := shutil.which(options.jax_python)) is None:
        raise ResultsError(f"--jax-python: {options.jax_python} is not an executable")
    return os.path.abspath(found)  # resolving links would leave a virtual environment


def _measure(case: Case, workers: _Workers, options: Namespace) -> Row:
    if case.is_fresh:
        workers.close()
    homes: dict[tuple[str, str], Worker] = {}
    baselines: dict[Worker, int] = defaultdict(int)
    lanes: dict[Worker, ThreadPoolExecutor] = defaultdict(partial(ThreadPoolExecutor, 1))
    setups: dict[str, dict[str, Future[Any]]] = defaultdict(dict)

    def set_up(worker: Worker, each: Way) -> Any:
        if case.prime:
            worker.set_up(case.prime)(1)
            worker.ask("clear")
            worker.ask("forget_peak_memory")
            baselines[worker] = worker.ask("peak_memory")
        return worker.set_up(each)

    for who, ways in case.contenders.items():
        for name, each in _named(ways).items():
            key = who, each.jax, each.one_core, case.is_fresh and name
            python = jax_python(options) if each.jax else sys.executable
            homes[who, name] = worker = workers.get(key, python)
            setups[who][name] = lanes[worker].submit(set_up, worker, each)
    for lane in lanes.values():  # all import and compile at once, but none while another is timed
        lane.shutdown()
    ready = {who: {name: f.result for name, f in ways.items()} for who, ways in setups.items()}
    results = compare(ready, options.seconds, options.repeats)

    row: Row = ({"steps": case.steps} if case.steps else {}) | dict(case.notes)
    if case.is_fresh or case.prime:
        used = {who: homes[who, each.way] for who, each in results.items() if each.median}
        row["memory"] = {who: w.ask("peak_memory") - baselines[w] for who, w in used.items()}
    workers.close() if case.is_fresh else workers.clear()
    for who, each in case.once.items():
        with recording_failure(results.setdefault(who, Result())):
            results[who].seconds.append(workers.get(who, sys.executable).set_up(each)(1))
    return recorded(results, row)


def recorded(results: Mapping[str, Result], row: Row) -> Row:
    """Adds each contender's median seconds, the range of its turns over that, and its way."""
    timed = {who: each for who, each in results.items() if each.median}
    row = row | {
        "seconds": {who: each.median for who, each in timed.items()},
        "spread": {
            who: round((max(each.seconds) - min(each.seconds)) / each.median, 2)
            for who, each in timed.items()
        },
        "way": {who: each.way for who, each in timed.items() if each.way},
    }
    errors = {who: each.error for who, each in results.items() if each.error}
    print(*(f"{who}:\n{error}\n" for who, error in errors.items()), end="", file=sys.stderr)
    lacks = {who: each.skipped or "it failed" for who, each in results.items() if who not in timed}
    if lacks:
        why = text.listed(f"{who} ({reason})" for who, reason in lacks.items())
        raise IncompleteError(why, row, bool(errors))
    return row


@dataclass(frozen=True)
class Comparison:
    """Makes a Suite of cases. Each contender gets a column of the table, and `columns` follow."""

    name: str
    about: str
    cases: Mapping[str, Case]
    columns: Mapping[str, Callable[[Row], str]]
    anchor: str = ""  # of its section in docs/speed.md
    ours: Sequence[str] = ("pyacrl",)  # the contenders that a peer could beat
    packages: Sequence[str] = ()
    seconds: float = SECONDS.default
    # For a sentence that lists where a peer wins: by the row's name, or under "" for any row.
    phrases: Mapping[str, str] = field(default_factory=dict)

    def rows_of(self, record: Record, *names: str) -> dict[str, Row]:
        """Those that are named, which must be there, or else all."""
        return {name: record[name] for name in names or self.cases if names or name in record}

    def table(self, record: Record, *contenders: str) -> str:
        """Of all contenders, or of those that are named. A column that is empty is left out."""
        every = (who for case in self.cases.values() for who in case.contenders)
        columns = {who: partial(value_of, who=who) for who in contenders or every} | self.columns
        lines = [
            {**self.cases[name].cells, **{title: cell(row) for title, cell in columns.items()}}
            for name, row in self.rows_of(record).items()
        ]
        titles = dict.fromkeys(title for line in lines for title in line)
        header = [title for title in titles if any(line.get(title) for line in lines)]
        return text.table(header, ([line.get(title, "") for title in header] for line in lines))

    def span(self, record: Record, who: str, other: str, *names: str) -> str:
        ratios = [ratio_of(row, who, other) for row in self.rows_of(record, *names).values()]
        if not any(ratios) or (names and None in ratios):
            raise ResultsError(f"{who} was not timed beside {other}")
        return text.span([each for each in ratios if each])

    def suite(self, views: Mapping[str, Callable[..., str]] | None = None, **others: Any) -> Suite:
        workers = _Workers()
        ways = (
            w
            for c in self.cases.values()
            for e in c.contenders.values()
            for w in _named(e).values()
        )
        has_jax = any(each.jax for each in ways)

        def value(record: Record, who: str, name: str) -> str:
            if not (figure := value_of(record[name], who)):
                raise ResultsError(f"{who} was not timed on {name}")
            return figure

        def jax_versions(options: Namespace) -> dict[str, Any]:
            with closing(Worker(jax_python(options))) as worker:
                return {"versions": worker.ask("versions", "jax", "rejax", "gymnax")}

        return Suite(
            self.name,
            self.about,
            {name: partial(_measure, case, workers) for name, case in self.cases.items()},
            {"table": self.table, "ratio": self.span, "value": value, **(views or {})},
            options=[SECONDS._replace(default=self.seconds), REPEATS, *[JAX_PYTHON] * has_jax],
            packages=self.packages,
            around=partial(closing, workers),
            **{"facts": jax_versions} if has_jax else {},
            **others,
        )
