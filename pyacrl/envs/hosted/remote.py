"""Envs in other processes, and what becomes of those when one of them fails."""

import abc
from typing import Any

from pyacrl.envs.hosted import logs
from pyacrl.envs.hosted.batch import HostedBatch


class RemoteBatch(HostedBatch):
    """A failure ends all the workers. New ones start when they are next needed."""

    _is_remote = True

    def probe(self, seed: int) -> None:
        super().probe(seed)
        self._find_logs()

    def evaluating(self, learnt: dict[str, Any]) -> Any:
        self._restart_if_stopped()
        return super().evaluating(learnt)

    def resume(self) -> None:
        self._restart_if_stopped()
        super().resume()

    @property
    @abc.abstractmethod
    def _is_stopped(self) -> bool: ...

    @abc.abstractmethod
    def _stop_workers(self, error: BaseException) -> RuntimeError | None:
        """Returns a better error, if there is one."""

    @abc.abstractmethod
    def _start_workers(self) -> None: ...

    def _fail(self, error: BaseException) -> None:
        better = (
            None if self.envs.unwrapped.closed or self._is_stopped else self._stop_workers(error)
        )
        super()._fail(better or error)
        if better:
            raise better from error

    def _restart_if_stopped(self) -> None:
        """The new workers get the statistics of the old ones."""
        if self._is_stopped:
            logs.set_aside(self._logs)
            self._start_workers()
            self.load_statistics(dict(self._statistics))
            self._find_logs()

    def _find_logs(self) -> None:
        base: Any = self.envs.unwrapped
        of_workers = (logs.open_logs(process.pid) for process in base.processes)
        self._logs = set().union(*of_workers) - logs.open_logs()
