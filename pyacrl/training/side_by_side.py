"""Runs tasks on a few threads, which share the cores and hand the user's code to the caller."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from pyacrl import native
from pyacrl.records.stopping import Stop


class SideBySide:
    """`run` starts the tasks in order. They must raise nothing, and ask `goes_on` now and then."""

    def __init__(self, cores: int, most: int | None) -> None:
        self.width, self._is_stopping = min(cores, most or cores), False
        self._caller = threading.current_thread()
        self._cores, self._busy = cores, list[threading.Thread]()
        self._requests: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = (
            queue.SimpleQueue()
        )

    def run(self, tasks: Sequence[Callable[[], None]]) -> None:
        """An interrupt is raised once the tasks under way have ended; a second one, at once."""
        left = deque(tasks)
        threads = [
            threading.Thread(target=self._work, args=(left,), name=f"pyacrl-{i}", daemon=True)
            for i in range(min(self.width, len(tasks)))
        ]
        self._busy = [*threads]
        stop = Stop.active or Stop()  # one that is listening lets only later signals interrupt
        try:
            with stop.interruptible():
                for thread in threads:
                    thread.start()
                while self._busy:
                    if request := self._requests.get():
                        _answer(*request)
        finally:
            self._is_stopping = True
            with stop.interruptible():
                for thread in filter(threading.Thread.is_alive, threads):
                    thread.join()

    def on_caller(self, function: Callable[[], Any]) -> Any:
        """Its result or its error, from the thread that called `run`. False once that stops."""
        if threading.current_thread() is self._caller:
            return function()
        self._requests.put((function, answer := Future[Any]()))
        while not self._is_stopping:
            try:
                answer.exception(timeout=0.05)
            except TimeoutError:
                continue
            return answer.result()
        return False

    def goes_on(self) -> bool:
        """For a task to ask. It also gives the last few the cores that the others have left."""
        native.cpu().limit_threads(self._cores // len(self._busy))
        return not self._is_stopping

    def _work(self, left: deque[Callable[[], None]]) -> None:
        try:
            while self.goes_on() and (task := _next(left)):
                task()
        finally:
            self._busy.remove(threading.current_thread())
            self._requests.put(None)


def _next(left: deque[Callable[[], None]]) -> Callable[[], None] | None:
    try:
        return left.popleft()
    except IndexError:
        return None


def _answer(function: Callable[[], Any], answer: Future[Any]) -> None:
    try:
        answer.set_result(function())
    except Exception as error:
        answer.set_exception(error)
