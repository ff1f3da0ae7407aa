"""A user's own `AsyncVectorEnv`."""

import multiprocessing.connection
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from pyacrl.arrays import Array, to_numpy
from pyacrl.envs.batch import Vector
from pyacrl.envs.hosted import scores
from pyacrl.envs.hosted.local import Env
from pyacrl.envs.hosted.remote import RemoteBatch
from pyacrl.envs.hosted.vector import Info, VectorBatch
from pyacrl.envs.hosted.workers.processes import PATIENCE, death, end
from pyacrl.spaces import observation_parts

_ASYNC_SETTINGS = (
    *("env_fns", "shared_memory", "copy", "context", "daemon", "worker"),
    *("observation_mode", "autoreset_mode", "max_concurrency"),
)


class AsyncBatch(RemoteBatch, VectorBatch):
    _is_stopped = _keeps_finals = False

    def __init__(self, envs: Vector) -> None:
        self._base: Any = envs.unwrapped
        super().__init__(envs, scores.in_users_workers(self._base))

    @property
    def is_closed(self) -> bool:
        return self.envs.closed and not self._is_stopped

    def close(self) -> None:
        self._is_stopped = False
        super().close()

    def _finals(self, info: Info, truncated: Array) -> Array:
        finals = super()._finals(info, truncated)
        is_suspect = not self._keeps_finals and self._mode is AutoresetMode.SAME_STEP
        if is_suspect and (to_numpy(finals) == to_numpy(self.observations))[truncated].any():
            with self.guarding_files():
                _require_fresh_arrays(self._base.env_fns[0]())
            self._keeps_finals = True
        return finals

    def _stop_workers(self, error: BaseException) -> RuntimeError | None:
        processes = self._base.processes
        better = _death_among(processes) if isinstance(error, EOFError | ConnectionError) else None
        for process in processes:
            process.terminate()
        end(processes, [*filter(None, self._base.parent_pipes)])
        self._is_stopped = self._base.closed = True
        if isinstance(error, KeyboardInterrupt):
            self._restart_if_stopped()  # its owner may want it before we do
        return better

    def _start_workers(self) -> None:
        self._base.closed = False
        known = vars(self._base).keys() & _ASYNC_SETTINGS
        AsyncVectorEnv.__init__(self._base, **{x: getattr(self._base, x) for x in known})
        self._is_stopped = False


def _death_among(processes: list[Any]) -> RuntimeError | None:
    # Its pipe closes a moment before it has an exit code.
    ended = multiprocessing.connection.wait([each.sentinel for each in processes], PATIENCE)
    found = None
    for index, process in enumerate(processes):
        process.join(PATIENCE if process.sentinel in ended else 0)
        if (code := process.exitcode) is not None and (code or not found):
            found = death(f"env {index}", code)
    return found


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
