"""How the caller starts all its workers and hears that they are done, in microseconds."""

import os
import time
from typing import Any

_SPIN = 1e-3  # seconds: through the caller's work between two steps, and a slower worker's step
_LONGEST_REST = 1024  # waits


class Bell:
    """A semaphore whose one waiter stays awake for a while, as long as that has been paying."""

    def __init__(self, context: Any, spins: bool) -> None:
        self._semaphore, self._spins = context.Semaphore(0), spins
        self._rest = self._penalty = 0

    def ring(self) -> None:
        self._semaphore.release()

    def wait(self, timeout: float | None = None) -> bool:
        take = self._semaphore.acquire
        if self._rest:
            self._rest -= 1
        elif self._spins:
            now = time.perf_counter()
            deadline = now + _SPIN
            while now < deadline:
                if take(False):
                    self._penalty -= self._penalty > 0
                    return True
                os.sched_yield()  # the caller may need this very core
                before, now = now, time.perf_counter()
            # Whoever yields to a busy process loses a time slice, where a sleeper would preempt it.
            if now - before > _SPIN / 2:
                self._rest, self._penalty = self._penalty, min(2 * self._penalty + 8, _LONGEST_REST)
        return bool(take(True, timeout))


class Countdown:
    """Rings when the last worker arrives, so that the caller wakes once a step."""

    def __init__(self, context: Any, workers: int, spins: bool) -> None:
        self.bell, self._tokens = Bell(context, spins), context.Semaphore(0)
        self._others = range(workers - 1)

    def start(self) -> None:
        for _ in self._others:
            self._tokens.release()

    def arrive(self) -> None:
        if not self._tokens.acquire(False):
            self.bell.ring()
