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

    def __init__(self, pass_on: Callable[[], None] = lambda: None) -> None:
        self.asked = 0
        self._pass_on, self._may_interrupt = pass_on, False
        main = threading.main_thread().ident or 0
        self._timer = threading.Timer(_PATIENCE, signal.pthread_kill, (main, signal.SIGINT))
        self._timer.daemon = True

    def install(self) -> dict[int, Any]:
        """Returns the handlers that were there."""
        is_main = threading.current_thread() is threading.main_thread()
        return {number: signal.signal(number, self._hear) for number in SIGNALS if is_main}

    def __enter__(self) -> "Stop":
        self._previous = self.install()
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """An interrupt ends the block, and the code after it runs."""
        with contextlib.suppress(Stopped):
            try:
                self._may_interrupt = True
                yield
            finally:
                self._may_interrupt = False

    def _hear(self, number: int, _frame: object) -> None:
        if not self.asked:
            self.asked = number
            self._timer.start()
            self._pass_on()
        elif number == signal.SIGINT and self._may_interrupt:
            self._may_interrupt = False
            raise Stopped(self.asked)
