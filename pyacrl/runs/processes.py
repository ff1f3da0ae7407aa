"""Worker processes that save at a signal and never outlive their parent."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

from pyacrl import machine
from pyacrl.records.stopping import SIGNALS, Stop
from pyacrl.runs.job import Job

Result = TypeVar("Result")

_stop = Stop()  # a worker's


def share_cores(job: Job, tasks: int, workers: int | None = None) -> tuple[int, int]:
    """How many of so many runs go at a time, unless `workers` says, and the threads of each."""
    cores = machine.usable_cores()
    threads = job.settings.threads or max(cores // min(tasks, workers or tasks), 1)
    busy = getattr(job.settings, "num_workers", threads)  # A3C's
    return min(workers or max(cores // busy, 1), tasks), threads


def run_calls(
    function: Callable[..., Result], calls: Iterable[tuple[Any, ...]], workers: int, stop: Stop
) -> Iterator[Result]:
    """`function(*arguments, stop)` for each call in order. A single worker is this process, and
    several have a `Stop` each.
    """
    if workers == 1:
        yield from (function(*arguments, stop) for arguments in calls)
        return
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start) as pool:
        # Workers inherit the mask, so that a signal waits until they can save.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        try:
            results = [pool.submit(_call, function, arguments) for arguments in calls]
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        try:
            for result in results:
                yield result.result()
        except BaseException:
            stop_workers()
            raise


def stop_workers() -> None:
    """Each saves first. An env's own processes are left to their owner."""
    for child in multiprocessing.active_children():
        if child.name.startswith("SpawnProcess") and not child.daemon:
            child.terminate()


def _start() -> None:
    _stop.install()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _call(function: Callable[..., Result], arguments: tuple[Any, ...]) -> Result:
    return function(*arguments, _stop)
