"""Ctrl-C and SIGTERM, turned into a stop at the end of the iteration."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM)
_PATIENCE = 5.0  # seconds; schedulers kill a job soon after they ask it to end


class Stopped(KeyboardInterrupt):
    def __init__(self, number: int, message: str = "interrupted") -> None:
        super().__init__(number, message)
        self.status, self.message = 128 + number, message


class Stop:
    """`asked` is the first signal's number. A further Ctrl-C, or a long wait, interrupts."""

    active: "Stop | None" = None  # the one that hears signals now

    def __init__(self, pass_on: Callable[[], None] = lambda: None) -> None:
        self.asked, self.signals = 0, [*SIGNALS]
        self._pass_on, self._may_interrupt = pass_on, False
        main = threading.main_thread().ident or 0
        self._timer = threading.Timer(_PATIENCE, signal.pthread_kill, (main, signal.SIGINT))
        self._timer.daemon = True

    def install(self) -> dict[int, Any]:
        """Returns the handlers that were there."""
        if not _is_main():
            return {}
        Stop.active = self
        return {number: signal.signal(number, self._hear) for number in self.signals}

    def __enter__(self) -> "Stop":
        self._outer, self._previous = Stop.active, self.install()
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        if Stop.active is self:
            Stop.active = self._outer
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """An interrupt ends the block, and the code after it runs."""
        if not _is_main() or Stop.active is not self:  # no interrupt of its own comes here
            yield
            return
        before = self._may_interrupt
        with contextlib.suppress(Stopped):
            try:
                self._may_interrupt = True
                yield
            finally:
                self._may_interrupt = before

    def _hear(self, number: int, _frame: object) -> None:
        if not self.asked:
            self.asked = number
            self._timer.start()
            self._pass_on()
        elif number == signal.SIGINT and self._may_interrupt:
            self._may_interrupt = False
            raise Stopped(self.asked)


@contextlib.contextmanager
def listening() -> Iterator[Stop]:
    """The program's own `Stop`. Without one, a signal is only put off until the block has ended."""
    if Stop.active is not None:
        yield Stop.active
        return
    stop = Stop()
    stop.signals = [x for x in SIGNALS if signal.getsignal(x) not in (signal.SIG_IGN, None)]
    with stop:
        yield stop
    if stop.asked:
        signal.raise_signal(stop.asked)


def _is_main() -> bool:
    return threading.current_thread() is threading.main_thread()
