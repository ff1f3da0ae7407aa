"""Envs in worker processes, and what becomes of those when one of them fails."""

import copy
import functools
import multiprocessing.connection
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from pyacrl.arrays import FLOAT64, HOST
from pyacrl.envs import masks
from pyacrl.envs.batch import Vector
from pyacrl.envs.hosted import statistics
from pyacrl.envs.hosted.local import Env, name_of
from pyacrl.envs.hosted.vector import VectorBatch
from pyacrl.spaces import observation_layout

_FAILURE = "failure"
_PATIENCE = 0.5  # seconds


class WorkerBatch(VectorBatch):
    """Our own worker processes, or a user's `AsyncVectorEnv`."""

    def __init__(self, envs: Vector) -> None:
        super().__init__(envs)
        self._base: Any = envs.unwrapped
        self.name = getattr(self._base, "env_name", self.name)

    def _fail(self, error: BaseException) -> None:
        better = None if self._base.closed else stop_workers(self._base, error)
        super()._fail(better or error)
        if better:
            raise better from error


class WorkerEnvs(AsyncVectorEnv):
    """An env a process. Infos hold action masks alone. After a failure, `reset` starts anew."""

    def __init__(self, make: Callable[[], Env], count: int) -> None:
        self._make, self.has_failed = make, False
        self._talking = threading.Lock()  # a callback may ask while an A3C worker steps
        try:
            makers = [functools.partial(_Reporter, make, os.getpid())] * count
            super().__init__(makers, autoreset_mode=AutoresetMode.SAME_STEP)
            self.env_name: str = self.get_attr("env_name")[0]
        except BaseException as error:
            if failure := stop_workers(self, error):
                raise failure from error
            raise

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        if self.has_failed:
            WorkerEnvs.__init__(self, self._make, self.num_envs)
        with self._talking:
            return super().reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        with self._talking:
            return super().step(actions)

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        with self._talking:
            return super().call(name, *args, **kwargs)

    def reset_wait(self, timeout: float | None = None) -> Any:
        return self._receive(super().reset_wait, timeout)

    def step_wait(self, timeout: float | None = None) -> Any:
        return self._receive(super().step_wait, timeout)

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        if terminate or not all(process.is_alive() for process in self.processes):
            stop_workers(self, None)
        else:
            super().close_extras(timeout)
        self.has_failed = False

    def _receive(self, wait: Callable[[float | None], Any], timeout: float | None) -> Any:
        # Gymnasium reads the pipes in turn, so one stuck worker would hide another's death.
        pending = set(self.parent_pipes) if timeout is None else set()
        while pending:
            ready = multiprocessing.connection.wait(pending, _PATIENCE)
            if not ready and not all(process.is_alive() for process in self.processes):
                raise EOFError("a worker has ended")
            pending.difference_update(ready)
        results = wait(timeout)
        if _FAILURE in (info := results[-1]):
            index = np.flatnonzero(info[f"_{_FAILURE}"])[0]
            cause, trace = info[_FAILURE][index]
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
        envs.has_failed = True
    else:
        envs.closed = True
    return better


class _Reporter(gymnasium.Env[Any, Any]):
    """Runs in a worker. It reports a failure as text, since not every exception can be pickled."""

    def __init__(self, make: Callable[[], Env], parent: int) -> None:
        if os.getpid() != parent:  # which makes one too, to learn the spaces
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C does
            if torch := sys.modules.get("torch"):  # a fork does not copy its threads
                torch.set_num_threads(1)
        self._env = env = make()
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.metadata = dict(env.metadata)
        self.env_name = name_of(env.unwrapped)
        self._layout = observation_layout(env.observation_space)
        self._masks = masks.single_method(env)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:  # or envs that use NumPy's global stream would all draw the same
            np.random.seed(seed % 2**32)
        try:
            observation, info = self._env.reset(seed=seed, options=options)
            return self._checked(observation), self._info(info)
        except Exception as error:
            return self.observation_space.sample(), _describe(error)

    def step(self, action: Any) -> Any:
        try:
            observation, reward, terminated, truncated, info = self._env.step(action)
            paid = HOST.convert(reward, FLOAT64, (), "the reward").item()
            outcome = paid, bool(terminated), bool(truncated)
            if terminated or truncated:  # the reset may reuse its array
                return copy.deepcopy(self._checked(observation)), *outcome, {}
            return self._checked(observation), *outcome, self._info(info)
        except Exception as error:
            return self.observation_space.sample(), 0.0, False, False, _describe(error)

    def close(self) -> None:
        self._env.close()

    def has_wrapper_attr(self, name: str) -> bool:
        return name in statistics.NAMES and self._env.has_wrapper_attr(name)

    def get_wrapper_attr(self, name: str) -> Any:
        return self._env.get_wrapper_attr(name) if name in statistics.NAMES else getattr(self, name)

    def set_wrapper_attr(self, name: str, value: Any, **options: Any) -> Any:
        return self._env.set_wrapper_attr(name, value, **options)

    def _checked(self, observation: Any) -> Any:
        stored = self._layout.stored(observation, ())  # shared memory would broadcast a wrong shape
        return observation if self._layout.parts else stored

    def _info(self, info: dict[str, Any]) -> dict[str, Any]:
        mask = self._masks() if self._masks else info.get(masks.KEY)
        return {} if mask is None else {masks.KEY: np.asarray(masks.flat(mask))}


def _describe(error: Exception) -> dict[str, Any]:
    return {_FAILURE: (f"{type(error).__name__}: {error}", traceback.format_exc())}
