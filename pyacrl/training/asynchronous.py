"""Trainers on threads of their own, with one set of weights and one optimiser state."""

import contextlib
import copy
import itertools
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from pyacrl.config import A3CConfig
from pyacrl.envs.batch import EnvBatch
from pyacrl.networks.network import Network
from pyacrl.networks.watch import copy_hooks
from pyacrl.training import logbook
from pyacrl.training.learner import Learner
from pyacrl.training.loop import Loop
from pyacrl.training.metrics import Iteration
from pyacrl.training.trainer import Trainer

# Seconds of iterations that a worker reports at once. Waking the caller for each would cost more
# than a small iteration does.
_REPORT_PERIOD = 0.002
_PATIENCE = 2.0  # seconds that an interrupt or an error waits for a worker's env
_NO_COPIES = (
    "each A3C worker needs envs of its own, and this env cannot be copied: "
    "pass an id or a function that makes a new gymnasium.Env"
)


class AsyncTrainer(Trainer):
    """Holds the shared weights, and hears its workers' reports on the thread that called."""

    _config: A3CConfig

    def __init__(self, config: A3CConfig, batch: EnvBatch, *arguments: Any) -> None:
        if batch.make_copy is None:
            raise TypeError(_NO_COPIES)
        super().__init__(config, batch, *arguments)
        self.workers: list[Trainer] = []
        self._thread = threading.local()
        self._stuck: set[EnvBatch] = set()
        self._made = 0  # workers so far

    @property
    def current(self) -> Trainer:
        return getattr(self._thread, "worker", self)

    def run(self, loop: Loop) -> None:
        threads, goes_on = torch.get_num_threads(), True
        try:
            while goes_on:
                self._make_workers()
                goes_on = loop.progress.steps < loop.goal and self._run_workers(loop)
        finally:
            torch.set_num_threads(threads)

    def close(self) -> None:
        """Envs that are stuck might never close."""
        for batch in self._batches():
            if batch not in self._stuck:
                batch.close()

    def _batches(self) -> set[EnvBatch]:
        return {self.batch, *(worker.batch for worker in self.workers)}

    def _reseed(self, random: np.random.Generator) -> None:
        super()._reseed(random)
        self._make_workers()
        for worker in self.workers:
            worker.collector.reseed(*random.integers(2**30, size=2).tolist())

    def _load_statistics(self, statistics: dict[str, Any]) -> None:
        for batch in self._batches():
            batch.load_statistics(statistics)

    def _make_workers(self) -> None:
        """Those that there are take up whatever has changed in the module."""
        config, own = self._config, self.learner
        for worker in self.workers:
            worker.learner.follow(_replica(own.network.policy), own.optimizer)
            if worker.batch is not self.batch:
                worker.batch.follow(self.batch)
        while len(self.workers) < config.num_workers:
            words = np.random.SeedSequence(config.seed, spawn_key=[self._made]).generate_state(2)
            noise_seed, seed = (words >> 2).tolist()
            batch = self.batch
            if self._made or batch.core is not None:
                if (fresh := batch.copy(config.num_envs, seed, threads=1)) is None:
                    raise TypeError(_NO_COPIES)
                batch = fresh
                batch.prepare(own.buffer.place, self.batch.reads_masks)
                batch.load_statistics(self.batch.statistics())
            self._made += 1
            buffer = own.buffer.sibling(config.n_steps, noise_seed, threads=1)
            shape = own.network.encoding, own.network.actions, own.network.device, config, 1
            network = Network(_replica(own.network.policy), *shape)
            quiet = self._ranks, lambda *_: None, own.optimizer
            learner = Learner(own.algorithm, config, network, buffer, batch.has_gaps, *quiet)
            self.workers.append(Trainer(config, batch, learner, seed, self._ranks))

    def _with_logged(self, iteration: Iteration) -> Iteration:
        """What was logged by other threads than the workers'."""
        sums = self.learner.logbook.take()
        return (
            iteration._replace(logged=logbook.added(iteration.logged, sums)) if sums else iteration
        )

    def _marks(self) -> tuple[int, str]:
        """Changes when the workers have something to take up."""
        with self.turn:
            self.learner.refresh()
        return self.learner.version, repr(self.batch.edits())

    def _run_workers(self, loop: Loop) -> bool:
        """True if it ends short of the goal for a rest, or a change in the module or the envs."""
        config, marks = self._config, self._marks()
        starts = itertools.count(loop.progress.steps, config.n_steps * config.num_envs)
        rest = loop.next_rest
        tickets = itertools.takewhile(lambda start: start < rest and start < loop.goal, starts)
        threads, goes_on = _Threads(self.workers, tickets, self._thread), True
        try:
            threads.start()
            for iteration in threads.reports():
                with self.turn:
                    loop.count(self._with_logged(iteration))
                goes_on = loop.announce(calls_back := loop.calls_back())
                if not goes_on or (calls_back and self._marks() != marks):
                    break
            if not threads.errors:
                threads.stop(math.inf)
        finally:
            threads.stop(_PATIENCE)
            for worker in threads.abandon():
                self.workers.remove(worker)
                self._stuck.add(worker.batch)
            for iteration in threads.done:  # they were learnt from, so they count
                loop.count(iteration)
        if threads.errors:
            raise threads.errors[0]
        return goes_on and loop.progress.steps < loop.goal


class _Threads:
    """Runs each worker on a thread. A ticket is the step count at which an iteration starts."""

    def __init__(self, workers: list[Trainer], tickets: Iterator[int], local: Any) -> None:
        self.errors: list[BaseException] = []
        self._workers, self._tickets, self._local = [*workers], tickets, local
        self._is_stopping = False
        self.done: deque[Iteration] = deque()
        # Short, so that a slow callback holds the workers back instead of falling behind them.
        self._wakeups: queue.Queue[None] = queue.Queue(len(workers))
        self._threads = [
            threading.Thread(
                target=self._work, args=(worker,), name=f"pyacrl-worker-{i}", daemon=True
            )
            for i, worker in enumerate(workers)
        ]
        self._finished: list[Trainer] = []

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def reports(self) -> Iterator[Iteration]:
        while not self.errors:
            is_over = len(self._finished) == len(self._threads)
            while self.done and not self.errors:
                yield self.done.popleft()
            if is_over:
                break
            self._wakeups.get()

    def stop(self, patience: float) -> None:
        """Waits that long for each worker's present iteration."""
        self._is_stopping, deadline = True, time.monotonic() + patience
        for thread in self._threads:
            while thread.is_alive() and time.monotonic() < deadline:
                with contextlib.suppress(queue.Empty):
                    self._wakeups.get_nowait()
                thread.join(0.001)

    def abandon(self) -> Iterator[Trainer]:
        """The workers that are still running. Any update of theirs is waited for."""
        for worker, thread in zip(self._workers, self._threads, strict=True):
            if thread.is_alive():
                with worker.turn:
                    worker.is_abandoned = True
                yield worker

    def _work(self, worker: Trainer) -> None:
        try:
            self._local.worker = worker
            torch.set_num_threads(1)
            worker.collector.resume()
            last_report = time.perf_counter()
            while not self._is_stopping and (ticket := next(self._tickets, None)) is not None:
                worker.iterate(ticket, self.done.append)
                if time.perf_counter() - last_report > _REPORT_PERIOD and not self._is_stopping:
                    self._wakeups.put(None)
                    last_report = time.perf_counter()
        except BaseException as error:
            self.errors.append(error)
            self._is_stopping = True
        finally:
            worker.collector.pause()
            self._finished.append(worker)
            with contextlib.suppress(queue.Full):  # the caller then has cause to wake already
                self._wakeups.put_nowait(None)


def _replica(policy: nn.Module) -> nn.Module:
    """A copy with parameters of its own. Buffers, such as running means, stay shared."""
    replica = copy.deepcopy(policy, {id(buffer): buffer.data for buffer in policy.buffers()})
    for own, shared in zip(replica.parameters(), policy.parameters(), strict=True):
        copy_hooks(shared, own)  # which deepcopy leaves behind
    return replica
