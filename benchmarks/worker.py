"""Runs contenders in processes of their own, so that no two share a thread pool or a heap."""

import gc
import os
import pickle
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

from benchmarks import machine
from benchmarks.machine import ROOT
from benchmarks.timing import Job, NotInstalledError, Timer, WorkerError, wall_clock

PATIENCE = 300  # seconds for one answer, so that a contender that hangs costs only its own figure
undo = ExitStack()  # what a contender's set-up wants done when its row has ended


@dataclass(frozen=True)
class Way:
    """One way to do some work: a function under contenders/ that returns a Job."""

    setup: str  # "module.function"
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    needs: tuple[str, ...] = ()  # it is skipped where one of these modules is not installed
    jax: bool = False  # runs under --jax-python
    torch_threads: int | None = None
    one_core: bool = False  # for a library that has no setting for its threads


def _send(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe, protocol=4)
    pipe.flush()


class Worker:
    """The parent's end. The process is blocked between calls."""

    def __init__(self, python: str = sys.executable, **variables: str) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by close)
        paths = [str(ROOT / "examples" / "envs"), *filter(None, [os.getenv("PYTHONPATH")])]
        variables |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(paths)}
        self._process = subprocess.Popen(
            [python, "-c", "from benchmarks.worker import serve; serve()"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            cwd=ROOT,
            env=os.environ | variables,
        )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def set_up(self, way: Way) -> Timer:
        return partial(self.ask, "time", self.ask("set_up", way))

    def ask(self, *message: object) -> Any:
        """Calls the method of _Server that the first word names."""
        assert self._process.stdin and self._process.stdout
        try:
            _send(self._process.stdin, message)
            if not select.select([self._process.stdout], [], [], PATIENCE)[0]:
                self._process.kill()
                raise EOFError
            answer = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            status = self._process.wait()
            self._log.seek(0)
            output = self._log.read().decode(errors="replace")
            raise WorkerError(f"{output}The worker exited with status {status}.") from None
        if isinstance(answer, NotInstalledError):
            raise answer
        return answer

    def close(self) -> None:
        with self._log, suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=10)  # the end of its input asks it to tidy up
        self._process.kill()
        self._process.wait()


class _Server:
    def __init__(self) -> None:
        self._jobs: list[tuple[Job, int | None]] = []

    def set_up(self, way: Way) -> int:
        if missing := [name for name in way.needs if find_spec(name) is None]:
            raise NotInstalledError(missing[0])
        if way.one_core:
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        _use(way.torch_threads)
        module, function = way.setup.split(".")
        setup = getattr(import_module(f"benchmarks.contenders.{module}"), function)
        self._jobs.append((setup(*way.args, **way.kwargs), way.torch_threads))
        return len(self._jobs) - 1

    def time(self, index: int, units: int) -> float:
        job, threads = self._jobs[index]
        _use(threads)
        seconds = wall_clock(job)(units)
        _settle()
        return seconds

    def clear(self) -> None:
        undo.close()
        self._jobs.clear()
        gc.collect()

    forget_peak_memory = staticmethod(machine.forget_peak_memory)
    peak_memory = staticmethod(machine.peak_memory)
    versions = staticmethod(machine.versions)


def _use(torch_threads: int | None) -> None:
    if torch_threads:
        import_module("torch").set_num_threads(torch_threads)


def _settle() -> None:
    """Waits for threads that spin after their work, which would slow the next contender."""
    for _ in range(60):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


def serve() -> None:
    # Whatever a library prints goes to the log and leaves the pipe to the answers.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    if not any((ROOT / "pyacrl" / "native").glob("*.so")):  # then an installed pyacrl goes first
        sys.path.sort(key=lambda entry: Path(entry).resolve() == ROOT)
    server = _Server()
    with undo:
        while sys.stdin.buffer.peek():
            method, *arguments = pickle.load(sys.stdin.buffer)
            try:
                _send(answers, getattr(server, method)(*arguments))
            except NotInstalledError as error:
                _send(answers, error)
