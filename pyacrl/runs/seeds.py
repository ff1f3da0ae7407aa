"""Trains several seeds of one job, each in a process with a share of the cores."""

import contextlib
import dataclasses
import multiprocessing
import os
import re
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from pyacrl import machine
from pyacrl.runs.job import Job
from pyacrl.runs.stopping import SIGNALS, Stop

_stop = Stop()  # a worker's


def seed_folders(folder: Path) -> dict[int, Path]:
    found = {
        int(match[1]): path
        for path in folder.glob("seed-*")
        if path.is_dir() and (match := re.fullmatch("seed-([0-9]+)", path.name))
    }
    return dict(sorted(found.items()))


def train_seeds(job: Job, folder: Path, trusts_env: bool) -> Iterator[tuple[int, float | None]]:
    """Each seed in order, with its greedy return if it has one. Those in `folder` are resumed."""
    cores, first = machine.usable_cores(), job.settings.seed or 0
    threads = job.settings.threads or max(cores // job.seeds, 1)
    busy = getattr(job.settings, "num_workers", 1) if job.algo == "a3c" else threads
    workers, seeds = min(max(cores // busy, 1), job.seeds), range(first, first + job.seeds)
    single = dataclasses.replace(job, seeds=1).with_settings(threads=threads)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start) as pool:
        # Workers inherit the mask, so that a signal waits until they can save.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        try:
            results = {
                seed: pool.submit(
                    _train, single.with_settings(seed=seed), folder / f"seed-{seed}", trusts_env
                )
                for seed in seeds
            }
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        try:
            for seed, result in results.items():
                yield seed, result.result()
        except BaseException:
            stop_workers()
            raise


def stop_workers() -> None:
    """Each saves first."""
    for child in multiprocessing.active_children():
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


def _train(job: Job, folder: Path, trusts_env: bool) -> float | None:
    if _stop.asked:
        return None
    from pyacrl.runs.training import Run, open_agent  # torch, which the parent does without

    with contextlib.closing(open_agent(job, folder, trusts_env)) as agent:
        folder.mkdir(exist_ok=True)
        run = Run(job, agent, folder, _stop)
        run.train()
        result = run.evaluate()
    return None if result is None else result.mean
