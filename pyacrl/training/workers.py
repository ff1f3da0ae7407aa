"""Threads that each collect and learn, on one set of weights and one optimiser state."""

import contextlib
import copy
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import nn

from pyacrl.envs import NativeVectorEnv
from pyacrl.envs.opening import Vector, open_envs
from pyacrl.rollout.sources import NativeSource
from pyacrl.training.engine import DEFINITION, Engine
from pyacrl.training.loop import Iteration, Loop
from pyacrl.training.optimizer import Optimizer

if TYPE_CHECKING:
    from pyacrl.training.agent import Agent

# Seconds of iterations that a worker reports at once. Waking the caller for each would cost more
# than a small iteration does.
_REPORT_PERIOD = 0.002


class Worker(Engine):
    """The engine of a stand-in for the agent, which has its own envs, buffer and gradient."""

    def __init__(
        self, agent: "Agent[Any]", envs: Vector, seeds: list[int], statistics: threading.Lock
    ) -> None:
        self.envs, self._statistics = envs, statistics
        self.buffer = agent.buffer.sibling(agent.config.n_steps, seeds[0], threads=1)
        self._stand_in = object.__new__(agent.__class__)
        self._imitate(agent)
        super().__init__(self._stand_in, seeds[1])

    def follow(self, agent: "Agent[Any]") -> None:
        """Takes up whatever has changed in the agent or its module."""
        self._imitate(agent)
        self.refresh()

    def _imitate(self, agent: "Agent[Any]") -> None:
        self._shared = agent.optimizer
        own = {"envs": self.envs, "buffer": self.buffer, "_policy": _replica(agent.policy)}
        quiet = {"say": lambda *_: None}
        vars(self._stand_in).update(vars(agent) | own | quiet | {"_engine": weakref.proxy(self)})

    def _new_optimizer(self, parameters: list[nn.Parameter]) -> Optimizer:
        return Optimizer(parameters, self._agent.config, self.buffer, self._shared)

    def _choose(self) -> None:
        super()._choose()
        agent = self._stand_in
        self._is_one_call = (
            isinstance(self.source, NativeSource)
            and not agent.config.normalize
            and "before_descent" not in vars(agent)
            and sum("before_descent" in vars(each) for each in type(agent).__mro__) == 1
        )

    def _collect_and_update(self) -> tuple[int, dict[str, float]]:
        """The gradient is taken on a snapshot of the weights, and applied to the shared ones."""
        buffer, source = self.buffer, self.source
        if self._learner is None:
            with torch.no_grad():
                torch._foreach_copy_([*self.optimizer.parameters], [*self._shared.parameters])
        elif self._is_one_call:
            assert isinstance(source, NativeSource)
            self._native_learner.iterate(
                *(source.envs.core, source.observations, source.final_observations),
                *(buffer.gamma, buffer.gae_lambda),
                *(self.optimizer.native_settings, self._fused_update),
            )
            return buffer.n_steps * buffer.num_envs, {}
        return super()._collect_and_update()

    # Running statistics are merged one worker at a time. Weights and moments never wait.

    def _finish_rollout(self) -> None:
        with self._statistics if self.buffer.normalizes_rewards else contextlib.nullcontext():
            super()._finish_rollout()

    def _absorb_observations(self) -> None:
        with self._statistics:
            super()._absorb_observations()


class AsyncEngine(Engine):
    """Owns the shared optimiser, and hears the workers' reports on the thread that called."""

    def __init__(self, agent: "Agent[Any]", env_seed: int) -> None:
        if isinstance(agent._env, VectorEnv) and type(agent._env) is not NativeVectorEnv:
            raise TypeError(
                "each A3C worker needs envs of its own, and this vector env cannot be copied: "
                "pass an id or a function that makes one gymnasium.Env"
            )
        super().__init__(agent, env_seed)
        self.workers: list[Worker] = []

    def run(self, loop: Loop) -> None:
        agent = self._agent
        if replaced := [name for name in DEFINITION if name in vars(agent)]:
            raise TypeError(f"A3C's workers cannot use a replaced {replaced[0]}(): subclass it")
        self._hire()
        previous_threads = torch.get_num_threads()
        try:
            while loop.progress.steps < loop.goal and self._run_workers(loop):
                pass
        finally:
            torch.set_num_threads(previous_threads)

    def close(self) -> None:
        for worker in self.workers:
            if worker.envs is not self._agent.envs:
                worker.envs.close()

    def _hire(self) -> None:
        agent, config = self._agent, self._agent.config
        if agent.envs.closed:
            raise RuntimeError("the agent's envs are closed")
        for worker in self.workers:
            worker.follow(agent)
        for i in range(len(self.workers), config.num_workers):
            seeds = np.random.SeedSequence(config.seed, spawn_key=[i]).generate_state(2) >> 2
            if type(agent.envs) is NativeVectorEnv:
                envs: Vector = agent.envs.sibling(config.num_envs, threads=1)
            else:
                settings = config.num_envs, 1, config.vectorization_mode, int(seeds[1])
                envs = open_envs(agent._env, *settings) if i else agent.envs
            statistics = self.workers[0]._statistics if i else threading.Lock()
            self.workers.append(Worker(agent, envs, seeds.tolist(), statistics))

    def _run_workers(self, loop: Loop) -> bool:
        """Until the goal or a change in the module. False if the callback asked to stop."""
        config, fingerprint = self._agent.config, self._fingerprint
        tickets = iter(range(loop.progress.steps, loop.goal, config.n_steps * config.num_envs))
        crew, goes_on = _Crew(self.workers, tickets), True
        try:
            crew.start()
            for iteration in crew.reports():
                loop.count(iteration)
                goes_on = loop.announce()
                if not goes_on or self._fingerprint is not fingerprint:
                    break
        finally:
            for iteration in crew.stop():  # they were learnt from, so they count
                loop.count(iteration)
        if crew.errors:
            raise crew.errors[0]
        if goes_on and self._fingerprint is not fingerprint:
            self._hire()
        return goes_on


class _Crew:
    """Runs each worker on a thread. A ticket is the step count at which an iteration starts."""

    def __init__(self, workers: list[Worker], tickets: Iterator[int]) -> None:
        self.errors: list[BaseException] = []
        self._tickets, self._is_stopping = tickets, False
        self._done: deque[Iteration] = deque()
        # Short, so that a slow callback holds the workers back instead of falling behind them.
        self._wakeups: queue.Queue[None] = queue.Queue(len(workers))
        self._threads = [
            threading.Thread(
                target=self._work, args=(worker,), name=f"pyacrl-worker-{i}", daemon=True
            )
            for i, worker in enumerate(workers)
        ]
        self._finished: list[Worker] = []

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

    def _work(self, worker: Worker) -> None:
        try:
            torch.set_num_threads(1)
            last_report = time.perf_counter()
            while not self._is_stopping and (ticket := next(self._tickets, None)) is not None:
                self._done.append(worker.iterate(ticket))
                if time.perf_counter() - last_report > _REPORT_PERIOD:
                    self._wakeups.put(None)
                    last_report = time.perf_counter()
        except BaseException as error:
            self.errors.append(error)
            self._is_stopping = True
        finally:
            self._finished.append(worker)
            self._wakeups.put(None)


def _replica(policy: nn.Module) -> nn.Module:
    """A copy with parameters of its own. Buffers, such as running means, stay shared."""
    replica = copy.deepcopy(policy, {id(buffer): buffer.data for buffer in policy.buffers()})
    for own, shared in zip(replica.parameters(), policy.parameters(), strict=True):
        for hook in (shared._backward_hooks or {}).values():  # deepcopy leaves these behind
            own.register_hook(hook)
        for hook in (shared._post_accumulate_grad_hooks or {}).values():
            own.register_post_accumulate_grad_hook(hook)
    return replica
