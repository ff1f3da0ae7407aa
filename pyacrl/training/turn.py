"""Lets threads use one agent in turn."""

import threading
import time


class Turn:
    """A reentrant lock that a thread in a tight loop cannot keep from the others."""

    def __init__(self) -> None:
        self._lock, self._waiting = threading.RLock(), list[None]()

    def __enter__(self) -> None:
        if not self._lock.acquire(blocking=False):
            self._waiting.append(None)
            try:
                self._lock.acquire()
            finally:
                self._waiting.pop()

    def __exit__(self, *_: object) -> None:
        self._lock.release()
        if self._waiting:
            time.sleep(1e-4)  # long enough for one of them to wake
