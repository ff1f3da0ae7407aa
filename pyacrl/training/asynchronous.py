"""Trainers on threads of their own, with one set of weights and one optimiser state."""

import contextlib
import copy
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
from pyacrl.training.learner import Learner
from pyacrl.training.loop import Loop
from pyacrl.training.metrics import Iteration
from pyacrl.training.trainer import Trainer

# Seconds of iterations that a worker reports at once. Waking the caller for each would cost more
# than a small iteration does.
_REPORT_PERIOD = 0.002


class AsyncTrainer(Trainer):
    """Holds the shared weights, and hears its workers' reports on the thread that called."""

    _config: A3CConfig

    def __init__(self, config: A3CConfig, batch: EnvBatch, *arguments: Any) -> None:
        if batch.make_copy is None:
            raise TypeError(
                "each A3C worker needs envs of its own, and this vector env cannot be copied: "
                "pass an id or a function that makes one gymnasium.Env"
            )
        super().__init__(config, batch, *arguments)
        self.workers: list[Trainer] = []
        self._thread = threading.local()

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
        for batch in {self.batch, *(worker.batch for worker in self.workers)}:
            batch.close()

    def _reseed(self, random: np.random.Generator) -> None:
        super()._reseed(random)
        self._make_workers()
        for worker in self.workers:
            worker.collector.reseed(*random.integers(2**30, size=2).tolist())

    def _load_statistics(self, statistics: dict[str, Any]) -> None:
        for batch in {self.batch, *(worker.batch for worker in self.workers)}:
            batch.load_statistics(statistics)

    def _make_workers(self) -> None:
        """Those that there are take up whatever has changed in the module."""
        config, own = self._config, self.learner
        for worker in self.workers:
            worker.learner.follow(_replica(own.network.policy), own.optimizer)
        for i in range(len(self.workers), config.num_workers):
            words = np.random.SeedSequence(config.seed, spawn_key=[i]).generate_state(2) >> 2
            noise_seed, seed = words.tolist()
            batch = self.batch
            if i or batch.core is not None:
                batch = batch.copy(config.num_envs, seed, threads=1)
                batch.prepare(own.buffer.place, self.batch.reads_masks)
            buffer = own.buffer.sibling(config.n_steps, noise_seed, threads=1)
            shape = own.network.encoding, own.network.actions, own.network.device, config, 1
            network = Network(_replica(own.network.policy), *shape)
            quiet = self._ranks, lambda *_: None, own.optimizer
            learner = Learner(own.algorithm, config, network, buffer, batch.has_gaps, *quiet)
            self.workers.append(Trainer(config, batch, learner, seed, self._ranks))

    def _run_workers(self, loop: Loop) -> bool:
        """Until the goal or a change in the module. False if a callback asked to stop."""
        config, version = self._config, self.learner.version
        tickets = iter(range(loop.progress.steps, loop.goal, config.n_steps * config.num_envs))
        threads, goes_on = _Threads(self.workers, tickets, self._thread), True
        try:
            threads.start()
            for iteration in threads.reports():
                loop.count(iteration)
                if (goes_on := loop.announce()) and loop.callbacks:
                    self.learner.refresh()
                if not goes_on or self.learner.version != version:
                    break
        finally:
            for iteration in threads.stop():  # they were learnt from, so they count
                loop.count(iteration)
        if threads.errors:
            raise threads.errors[0]
        return goes_on and loop.progress.steps < loop.goal


class _Threads:
    """Runs each worker on a thread. A ticket is the step count at which an iteration starts."""

    def __init__(self, workers: list[Trainer], tickets: Iterator[int], local: Any) -> None:
        self.errors: list[BaseException] = []
        self._tickets, self._local, self._is_stopping = tickets, local, False
        self._done: deque[Iteration] = deque()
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
            while self._done and not self.errors:
                yield self._done.popleft()
            if is_over:
                break
            self._wakeups.get()

    def stop(self) -> deque[Iteration]:
        """Waits for each worker's present iteration, and returns those not yet reported."""
        self._is_stopping = True
        for thread in self._threads:
            while thread.is_alive():
                with contextlib.suppress(queue.Empty):
                    self._wakeups.get_nowait()
                thread.join(0.001)
        return self._done

    def _work(self, worker: Trainer) -> None:
        try:
            self._local.worker = worker
            torch.set_num_threads(1)
            worker.collector.resume()
            last_report = time.perf_counter()
            while not self._is_stopping and (ticket := next(self._tickets, None)) is not None:
                worker.iterate(ticket, self._done.append)
                if time.perf_counter() - last_report > _REPORT_PERIOD:
                    self._wakeups.put(None)
                    last_report = time.perf_counter()
        except BaseException as error:
            self.errors.append(error)
            self._is_stopping = True
        finally:
            worker.collector.pause()
            self._finished.append(worker)
            self._wakeups.put(None)


def _replica(policy: nn.Module) -> nn.Module:
    """A copy with parameters of its own. Buffers, such as running means, stay shared."""
    replica = copy.deepcopy(policy, {id(buffer): buffer.data for buffer in policy.buffers()})
    for own, shared in zip(replica.parameters(), policy.parameters(), strict=True):
        copy_hooks(shared, own)  # which deepcopy leaves behind
    return replica
