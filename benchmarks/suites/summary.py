"""What the speed suites say together: where a peer wins, and which goals are met."""

from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from benchmarks import text
from benchmarks.results import Record, Row
from benchmarks.suite import Suite
from benchmarks.suites import calls, drop_ins, own_envs, scaling, together, training
from benchmarks.versus import FASTEST, PEERS, Comparison, ratio_of, seconds_of, value_of

MODULES = (own_envs, training, together, drop_ins, calls, scaling)
TIE = 1.1  # a smaller gain is within what turns differ by


class Line(NamedTuple):
    """A row of one of the page's tables."""

    comparison: Comparison
    name: str
    row: Row

    @property
    def work(self) -> str:
        return ", ".join([*self.comparison.cases[self.name].cells.values()][:2])

    @property
    def link(self) -> str:
        anchor = self.comparison.anchor
        return f"[{self.comparison.name}](#{anchor})"

    @property
    def phrase(self) -> str:
        phrases = self.comparison.phrases
        return phrases.get(self.name) or phrases.get("") or f"{self.comparison.name} ({self.work})"

    @property
    def fastest_peer(self) -> str:
        least = seconds_of(self.row, FASTEST)
        peer = next(who for who in PEERS if seconds_of(self.row, who) == least)
        return self.row["way"][peer] if peer == "Peer" else peer


def _lines(record: Record) -> Iterator[Line]:
    for comparison in (each for module in MODULES for each in module.COMPARISONS):
        for name, row in comparison.rows_of(record.others[comparison.name]).items():
            yield Line(comparison, name, row)


def _lost(record: Record) -> Iterator[tuple[Line, str, float]]:
    for line in _lines(record):
        for who in line.comparison.ours:
            if (ratio := ratio_of(line.row, who, FASTEST)) and ratio < TIE:
                yield line, who, ratio


def _peer_wins(record: Record) -> str:
    rows = []
    for line, who, ratio in _lost(record):
        work = line.work + f" ({who})" * (who != "pyacrl")
        values = (value_of(line.row, each) for each in (who, FASTEST))
        rows.append([line.link, work, *values, line.fastest_peer, text.times(ratio)])
    header = ["Table", "Row", "pyacrl", "Peer", "Which peer", "Ratio"]
    return text.table(header, rows) if rows else "There is no such row."


def _peer_wins_in_words(record: Record) -> str:
    return text.listed(line.phrase for line, _, _ in _lost(record)) or "none of the benchmarks"


def _missed_goals(record: Record) -> str:
    goals = {  # by row, since a row may stand in two tables
        (line.comparison.name, line.name, who, other): (line, goal, ratio)
        for line in reversed([*_lines(record)])
        for who, other, goal in line.comparison.cases[line.name].goals
        if (ratio := ratio_of(line.row, who, other))
    }
    rows = [
        [
            *(line.link, line.work, f"{who} / {other.replace(FASTEST, 'the faster peer')}"),
            *(f"{goal:g}{text.TIMES}", text.number(ratio) + text.TIMES),
        ]
        for (_, _, who, other), (line, goal, ratio) in reversed(goals.items())
        if ratio < goal
    ]
    if not rows:
        return f"All {len(goals)} are met."
    table = text.table(["Table", "Row", "Ratio", "Goal", "Measured"], rows)
    return f"Of {len(goals)} goals, {len(goals) - len(rows)} are met. These are not:\n\n{table}"


def _runs(record: Record) -> list[Row]:
    suites = (suite for module in MODULES for suite in module.SUITES)
    return [run for suite in suites for run in record.others[suite.name].runs.values()]


def _caution(record: Record) -> str:
    """Too few turns for a median show only that a suite runs."""
    suites = (suite.name for module in MODULES for suite in module.SUITES)
    trials = [
        f"`{name}`"
        for name in suites
        if any(run["options"].get("repeats", 3) < 3 for run in record.others[name].runs.values())
    ]
    warning = f" **Do not rely on {text.listed(trials)}: they hold figures of a trial run.**"
    return warning if trials else ""


def _spread(record: Record) -> str:
    return f"{median(each for line in _lines(record) for each in line.row['spread'].values()):.0%}"


SUITES = [
    Suite(
        "summary",
        "Measures nothing: shows where a peer wins, and the goals that are missed",
        {},
        {
            "both": lambda record: f"{_peer_wins(record)}\n\n{_missed_goals(record)}",
            "peer-wins": _peer_wins,
            "peer-wins-in-words": _peer_wins_in_words,
            "missed-goals": _missed_goals,
            "caution": _caution,
            "spread": _spread,
            "machine": lambda record: text.machine(_runs(record)),
            "provenance": lambda record: text.provenance(_runs(record)),
        },
    )
]
