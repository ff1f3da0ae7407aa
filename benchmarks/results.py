"""A results file: for each suite its rows, and the runs (machine, versions, commit) that made them.

{"ppo": {"runs": {"2027-01-02T15:04:05Z": {...}}, "rows": {"small": {"run": "2027-...", ...}}}}
"""

import fcntl
import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]  # plain data; "run" and "lacks" are the file's own keys
DIGITS = 6


class ResultsError(Exception):
    """A results file, or a page's request for a figure, that cannot be used."""


class Record(dict[str, Row]):
    """One suite's rows by name."""

    def __init__(self, saved: Mapping[str, Any], others: Mapping[str, "Record"]) -> None:
        super().__init__(saved.get("rows", {}))
        self.runs: dict[str, dict[str, Any]] = saved.get("runs", {})
        self.others = others  # every suite's record, for a view that spans several


def read(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        saved = json.loads(path.read_bytes() or "{}")
        for each in saved.values():
            for row in each["rows"].values():
                each["runs"][row["run"]]
    except (OSError, ValueError, AttributeError, KeyError, TypeError) as error:
        raise ResultsError(f"{path} is not a results file: {error!r}") from None
    return saved


def add(
    path: Path, suite: str, order: Sequence[str], name: str, row: Row, run: Mapping[str, Any]
) -> bool:
    """Merge one row into the file, unless that would put a part of a row over a whole one.

    `order` names the suite's rows. Those that it no longer has are dropped.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)  # suites may be run side by side
        saved = read(path)
        old = saved.get(suite, {"runs": {}, "rows": {}})
        if "lacks" in row and name in old["rows"] and "lacks" not in old["rows"][name]:
            return False
        key = row["run"]
        while old["runs"].get(key, plain(run)) != plain(run):  # another began in the same second
            key += "+"
        rows, runs = old["rows"] | {name: row | {"run": key}}, old["runs"] | {key: run}
        rows = {each: rows[each] for each in order if each in rows}
        used = sorted({each["run"] for each in rows.values()})
        saved[suite] = {"runs": {each: runs[each] for each in used}, "rows": rows}
        draft = path.with_name(f".{path.name}.new")
        draft.write_text(_layout(plain(dict(sorted(saved.items()))), 3) + "\n", encoding="utf-8")
        draft.replace(path)
        return True
    finally:
        os.close(folder)


def plain(value: Any) -> Any:
    """As strict JSON holds it, with floats cut to the digits that could matter."""
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, float):
        return float(f"{value:.{DIGITS}g}") if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): plain(each) for key, each in value.items()}
    return [plain(each) for each in value] if isinstance(value, list | tuple) else value


def _layout(value: Any, depth: int, indent: str = "") -> str:
    """A line for each row and each run, so that a diff shows which were measured again."""
    if not depth:
        return json.dumps(value)
    inner = indent + "  "
    lines = (f"{inner}{json.dumps(k)}: {_layout(v, depth - 1, inner)}" for k, v in value.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
