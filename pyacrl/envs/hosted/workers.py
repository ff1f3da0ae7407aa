"""Envs in worker processes, and what becomes of those when one of them fails."""

import functools
import multiprocessing.connection
import os
import secrets
import signal
import threading
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from pyacrl.arrays import Array, to_numpy
from pyacrl.envs.batch import EnvBatch, Vector
from pyacrl.envs.hosted import logs, scores
from pyacrl.envs.hosted.edits import Edits, GuardsAttributes
from pyacrl.envs.hosted.local import Env, held_envs
from pyacrl.envs.hosted.reporter import FAILURE, Reporter
from pyacrl.envs.hosted.vector import Info, VectorBatch
from pyacrl.spaces import observation_parts

_PATIENCE = 0.5  # seconds
_ASYNC_SETTINGS = (
    *("env_fns", "shared_memory", "copy", "context", "daemon", "worker"),
    *("observation_mode", "autoreset_mode", "max_concurrency"),
)


class WorkerBatch(VectorBatch):
    """Our own worker processes, or a user's `AsyncVectorEnv`. A failure ends them all."""

    _is_remote = True

    def __init__(self, envs: Vector) -> None:
        base: Any = envs.unwrapped
        self._base, self._is_ours = base, type(base) is WorkerEnvs
        ours = scores.FromInfos() if self._is_ours and any(base.get_attr("has_own_score")) else None
        super().__init__(envs, ours if self._is_ours else scores.in_users_workers(base))
        self.name = self._base.get_attr("env_name")[0] if self._is_ours else self.name
        self._is_stopped, self._keeps_finals = False, self._is_ours

    def probe(self, seed: int) -> None:
        super().probe(seed)
        self._find_logs()

    def follow(self, original: EnvBatch) -> None:
        self._base.apply_edits(original.edits())

    def edits(self) -> list[Edits]:
        return self._base.edits if self._is_ours else []

    def evaluating(self, learnt: dict[str, Any]) -> Any:
        self._restart_if_stopped()
        return super().evaluating(learnt)

    @property
    def is_closed(self) -> bool:
        return self.envs.closed and not self._is_stopped

    def close(self) -> None:
        self._is_stopped = False
        super().close()

    def resume(self) -> None:
        self._restart_if_stopped()
        super().resume()

    def _finals(self, info: Info, truncated: Array) -> Array:
        finals = super()._finals(info, truncated)
        is_suspect = not self._keeps_finals and self._mode is AutoresetMode.SAME_STEP
        if is_suspect and (to_numpy(finals) == to_numpy(self.observations))[truncated].any():
            with self.guarding_files():
                _require_fresh_arrays(self._base.env_fns[0]())
            self._keeps_finals = True
        return finals

    def _fail(self, error: BaseException) -> None:
        better = None
        if not (self._base.closed or self._is_stopped):
            self._is_stopped, better = True, stop_workers(self._base, error)
            if isinstance(error, KeyboardInterrupt) and not self._is_ours:
                self._restart_if_stopped()  # its owner may want it before we do
        super()._fail(better or error)
        if better:
            raise better from error

    def _restart_if_stopped(self) -> None:
        """The new workers get the statistics, and those of our own the edits, of the old ones."""
        if self._is_stopped:
            logs.set_aside(self._logs)
            self._base.closed = False
            if self._is_ours:
                self._base.start(secrets.randbits(30))
            else:
                known = vars(self._base).keys() & _ASYNC_SETTINGS
                AsyncVectorEnv.__init__(self._base, **{x: getattr(self._base, x) for x in known})
            self._is_stopped = False
            self.load_statistics(dict(self._statistics))
            self._find_logs()

    def _find_logs(self) -> None:
        of_workers = (logs.open_logs(process.pid) for process in self._base.processes)
        self._logs = set().union(*of_workers) - logs.open_logs()


def _require_fresh_arrays(env: Env) -> None:
    """Gymnasium's worker sends a final observation only after the reset that follows it."""
    with env:
        env.reset()
        last, first = env.step(env.action_space.sample())[0], env.reset()[0]
    for part in observation_parts(env.observation_space):
        if (last is first and part.path) or np.shares_memory(part.find(last), part.find(first)):
            raise ValueError(
                "the env reuses its observation array, so in same-step mode an AsyncVectorEnv "
                "loses each final observation: return a copy, use another autoreset_mode, or pass "
                "the env's function with vectorization_mode='async'"
            )


class WorkerEnvs(GuardsAttributes, AsyncVectorEnv):
    """An env a process. Infos hold action masks and scores alone."""

    def __init__(self, make: Callable[[], Env], count: int, seed: int) -> None:
        self._make, self.num_envs, self.is_stopped = make, count, False
        self.edits: list[Edits] = []  # of each worker
        self.start(seed)

    def start(self, seed: int) -> None:
        # Python 3.14's forkserver would lose all that was set up since the start, and run a script
        # with no __main__ guard again. So only a user's choice of spawn keeps us from forking.
        spawns = multiprocessing.get_start_method(allow_none=True) == "spawn"
        shared = (
            os.getpid(),
            dict(gymnasium.registry) if spawns else {},
            bool(held_envs(self._make)),
        )
        makers = [
            functools.partial(Reporter, self._make, seed + i, *shared) for i in range(self.num_envs)
        ]
        self.is_built, self._talking = False, threading.RLock()  # A3C's callbacks may ask too
        try:
            mode = AutoresetMode.SAME_STEP
            super().__init__(makers, context="spawn" if spawns else "fork", autoreset_mode=mode)
            self.is_stopped = False
            self.apply_edits(self.edits)
        except BaseException as error:
            if failure := stop_workers(self, error):
                raise failure from error
            raise
        self.is_built = True

    def apply_edits(self, edits: list[Edits]) -> None:
        """Where there are more workers than edits, these go round again."""
        if any(edits):
            by_worker = {each.pid: edits[i % len(edits)] for i, each in enumerate(self.processes)}
            self.call("apply_edits", by_worker)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        with self._talking:
            return super().reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        with self._talking:
            return super().step(actions)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self._ask(name)

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        with self._talking:
            if name == "has_wrapper_attr":
                return super().call(name, *args)
            results = self._ask(name, *args, **kwargs)
            self.edits = [*super().call("edits")]
            return results

    def set_attr(self, name: str, values: Any) -> None:
        with self._talking:
            super().set_attr(name, values)
            self.edits = [*super().call("edits")]

    def _ask(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        with self._talking:
            if not all(super().call("has_wrapper_attr", name)):  # which would end the workers
                raise AttributeError(f"the envs have no attribute {name!r}")
            return super().call(name, *args, **kwargs)

    def reset_wait(self, timeout: float | None = None) -> Any:
        return self._receive(super().reset_wait, timeout)

    def step_wait(self, timeout: float | None = None) -> Any:
        return self._receive(super().step_wait, timeout)

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        if (
            terminate
            or self.is_stopped
            or not all(process.is_alive() for process in self.processes)
        ):
            stop_workers(self, None)
        else:
            super().close_extras(timeout)

    def _receive(self, wait: Callable[[float | None], Any], timeout: float | None) -> Any:
        # Gymnasium reads the pipes in turn, so one stuck worker would hide another's death.
        pending = set(self.parent_pipes) if timeout is None else set()
        while pending:
            ready = multiprocessing.connection.wait(pending, _PATIENCE)
            if not ready and not all(process.is_alive() for process in self.processes):
                raise EOFError("a worker has ended")
            pending.difference_update(ready)
        results = wait(timeout)
        if FAILURE in (info := results[-1]):
            index = np.flatnonzero(info[f"_{FAILURE}"])[0]
            cause, trace = info[FAILURE][index]
            error = RuntimeError(f"env {index} raised {cause}")
            error.add_note(f"in its worker process:\n{trace}")
            raise error
        return results


def stop_workers(envs: AsyncVectorEnv, error: BaseException | None) -> RuntimeError | None:
    """Ends every worker. Returns a better error, if `error` only says that a pipe broke."""
    processes = [process for process in getattr(envs, "processes", []) if process.pid]
    better = None
    if isinstance(error, EOFError | ConnectionError) and processes:
        # Its pipe closes a moment before it has an exit code.
        ended = multiprocessing.connection.wait([each.sentinel for each in processes], _PATIENCE)
        for index, process in enumerate(processes):
            process.join(_PATIENCE if process.sentinel in ended else 0)
            if (code := process.exitcode) is not None and (code or not better):
                cause = f"exit code {code}" if code >= 0 else signal.strsignal(-code)
                better = RuntimeError(f"the worker process of env {index} died: {cause}")
    for process in processes:
        process.terminate()
    for process in processes:
        process.join(_PATIENCE)
        process.kill()
        process.join()
    for pipe in filter(None, getattr(envs, "parent_pipes", [])):
        pipe.close()
    if isinstance(envs, WorkerEnvs):
        envs.is_stopped = True
    else:
        envs.closed = True
    return better
