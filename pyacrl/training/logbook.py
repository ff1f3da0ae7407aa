"""Numbers that a user's loss or callback reports."""

import numbers
import threading
from typing import Any

import numpy as np
import torch
from torch import Tensor

Sums = dict[str, tuple[float, int]]  # by name, a sum and how many numbers are in it


def added(*parts: Sums) -> Sums:
    total: Sums = {}
    for part in parts:
        for name, (amount, count) in part.items():
            before = total.get(name, (0.0, 0))
            total[name] = before[0] + amount, before[1] + count
    return total


def means(sums: Sums) -> dict[str, float]:
    return {name: amount / count for name, (amount, count) in sums.items()}


class Logbook:
    """In an update on a card the sums stay there, so that nothing waits and a graph can replay."""

    def __init__(self) -> None:
        # During such an update: a scalar that is nonzero once its steps no longer count.
        self.stopped: Tensor | None = None
        self._sums: Sums = {}
        self._on_card: dict[str, Tensor] = {}
        self._lock = threading.Lock()

    def add(self, name: str, value: Any) -> None:
        """An array counts as its mean."""
        if not isinstance(name, str):
            raise TypeError(f"the name to log under must be a string, not {name!r}")
        if isinstance(value, Tensor):
            value = value.detach().float().mean() if value.ndim else value.detach()
        elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            value = float(value.mean())
        elif not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a number, an array or a tensor, not {value!r}")
        if (stopped := self.stopped) is None:
            own = {name: (float(value), 1)}
            with self._lock:
                self._sums |= added({name: self._sums.get(name, (0.0, 0))}, own)
            return
        if name not in self._on_card:
            self._on_card[name] = stopped.new_zeros(2)
        counts, sums = stopped == 0, self._on_card[name]
        sums[0] += torch.where(counts, stopped.new_zeros(()) + value, 0)
        sums[1] += counts

    def take(self) -> Sums:
        """Those since the last call."""
        if not self._sums:
            return {}
        with self._lock:
            sums, self._sums = self._sums, {}
        return sums

    def take_all(self) -> Sums:
        """Those on a card too. Call it once the update has been waited for."""
        if not self._on_card:
            return self.take()
        table = torch.stack([*self._on_card.values()]).tolist()
        for sums in self._on_card.values():
            sums.zero_()
        pairs = zip(self._on_card, table, strict=True)
        return added(self.take(), {name: (total, int(n)) for name, (total, n) in pairs if n})
