"""Adds up the numbers in the last `info` of episodes."""

import abc
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pyacrl.arrays import BOOL, FLOAT64, HOST, Array, Place, is_tensor, library_of, to_numpy

Info = Mapping[Any, Any]
Numbers = dict[str, float]
Totals = dict[str, tuple[float, int]]  # a sum, and the episodes that it is over

_SCALARS = (float, int, np.floating, np.integer, np.bool_)
# How wrappers and vector envs talk to a trainer.
_PLUMBING = frozenset(
    {"action_mask", "TimeLimit.truncated", "terminal_observation"}
    | {"final_obs", "final_observation", "final_info"}
)


def numbers_in(info: Info) -> Numbers:
    """Of one env. An array of one element is a number, and NaN is none."""
    found = {}
    for name, value, _ in _leaves(info, "", False):
        if not isinstance(value, _SCALARS):
            if not _is_numeric(value) or math.prod(value.shape) != 1:
                continue
            value = value.item()
        if value == value:
            found[name] = float(value)
    return found


def _leaves(info: Info, prefix: str, is_batched: bool) -> Iterator[tuple[str, Any, Any]]:
    """Each one's name and value, and in a batch's info, any flags of the envs that have it."""
    for key, value in info.items():
        is_flags = is_batched and str(key).startswith("_") and key[1:] in info
        if is_flags or key in _PLUMBING:
            continue
        if not isinstance(value, Mapping):
            yield f"{prefix}{key}", value, info.get(f"_{key}") if is_batched else None
        elif not value.keys() >= {"r", "l", "t"}:  # a recorder's return, length and clock
            yield from _leaves(value, f"{prefix}{key}/", is_batched)


def _is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf"
    return is_tensor(value) and not value.is_complex()


class Tally(abc.ABC):
    @abc.abstractmethod
    def limit(self, steps: float | np.ndarray[Any, Any]) -> None:
        """Call at a reset. Only episodes that begin within an env's next `steps` will count."""

    @abc.abstractmethod
    def take(self) -> Totals:
        """Those since the last call. A name that no episode reported is left out."""

    def clear(self) -> None:
        self.take()


class RowTally(Tally):
    """Kernels keep it, in a row for each env: its steps left, then each name's sum and count."""

    def __init__(self, names: Sequence[str], count: int, place: Place = HOST) -> None:
        self._names, self._place = names, place
        self.rows = place.zeros((count, 1 + 2 * len(names)), FLOAT64)
        self._totals = self.rows[:, 1:]
        self.limit(math.inf)

    def limit(self, steps: float | np.ndarray[Any, Any]) -> None:
        if self._names:
            is_array = isinstance(steps, np.ndarray)
            self.rows[:, 0] = self._place.cast(steps, FLOAT64, "steps") if is_array else steps

    def take(self) -> Totals:
        if not self._names:
            return {}
        totals = self._totals.sum(0).tolist()
        self.clear()
        rows = zip(self._names, totals[::2], totals[1::2], strict=True)
        return {name: (total, int(n)) for name, total, n in rows if n and name not in _PLUMBING}

    def clear(self) -> None:
        """It does not wait for a card."""
        if self._names:
            self._totals[...] = 0


class HostedTally(Tally):
    """For envs that Python steps. Their names show only as episodes end."""

    def __init__(self, count: int) -> None:
        self._count, self._totals = count, Totals()
        self.steps_left: Array | None = None  # None for no limit
        self.counts_down = False  # limits of zero or infinity stay as they are
        self._unread: dict[tuple[str, ...], Array] = {}  # sums and counts, which may be on a card

    def limit(self, steps: float | np.ndarray[Any, Any]) -> None:
        is_limited = isinstance(steps, np.ndarray) or steps < math.inf
        self.steps_left = np.full(self._count, steps, FLOAT64) if is_limited else None
        self.counts_down = is_limited and bool(np.any((steps > 0) & (steps < math.inf)))

    def advance(self, ended: Array, place: Place) -> None:
        """After each step under a limit. An episode under way keeps one step in hand."""
        left = place.cast(self.steps_left, FLOAT64, "steps")
        self.steps_left = library_of(left).maximum(left - 1, ((left > 0) & ~ended) * 1.0)

    def add(self, env: int, numbers: Numbers) -> None:
        if self.steps_left is None or self.steps_left[env] > 0:
            for name, value in numbers.items():
                self._add(name, value, 1)

    def add_batch(self, info: Any, ended: Array, place: Place) -> None:
        """`info` is laid out as Gymnasium's vector envs do it, or is a dict for each env."""
        if not isinstance(info, Mapping):
            for env in np.flatnonzero(to_numpy(ended)).tolist():
                self.add(env, numbers_in(info[env] or {}))
            return
        if self.steps_left is not None:
            ended = ended & (place.cast(self.steps_left, FLOAT64, "steps") > 0)
        columns = {}
        for name, value, has in _leaves(info, "", True):
            if (column := self._column(value, place)) is not None:
                columns[name] = column
                if has is not None:
                    has = place.cast(has, BOOL, f"the flags of info[{name!r}]")
                    columns[name] = library_of(column).where(has, column, math.nan)
        if not columns:
            return
        library, names = library_of(ended), tuple(columns)
        table = library.stack([*columns.values()])
        counts = (table == table) & ended
        with np.errstate(invalid="ignore"):  # infinities of both signs
            totals = library.stack([library.where(counts, table, 0.0), counts * 1.0]).sum(2)
            self._unread[names] = totals + self._unread.get(names, 0)

    def take(self) -> Totals:
        while self._unread:
            names, totals = self._unread.popitem()
            for name, total, count in zip(names, *totals.tolist(), strict=True):
                if count:
                    self._add(name, total, int(count))
        totals, self._totals = self._totals, {}
        return totals

    def _add(self, name: str, total: float, count: int) -> None:
        before = self._totals.get(name, (0.0, 0))
        self._totals[name] = before[0] + total, before[1] + count

    def _column(self, value: Any, place: Place) -> Array | None:
        """A number for each env, if `value` holds that. A single number stands for them all."""
        count = self._count
        if isinstance(value, _SCALARS):
            return place.zeros(count, FLOAT64) + float(value)
        if isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.object_:
            value = np.array([numbers_in({"": each}).get("", math.nan) for each in value])
        if not _is_numeric(value) or value.shape not in ((), (count,), (count, 1)):
            return None
        column = place.cast(value, FLOAT64, "info").reshape(-1)
        return library_of(column).broadcast_to(column, (count,))
