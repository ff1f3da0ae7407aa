"""One contender in a process of its own, so that no two share a thread pool or a heap."""

import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

from benchmarks import machine
from benchmarks.timing import NotInstalledError, WorkerError, wall_clock
from benchmarks.workloads import Contender, Workload

ROOT = Path(__file__).resolve().parent.parent


def _send(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe, protocol=4)
    pipe.flush()


class Worker:
    """The parent's end: a Timer once it is started. The process is blocked between calls."""

    def __init__(self, python: str, contender: Contender, workload: Workload) -> None:
        self.peak_rss: int | None = None
        self._task = contender, workload
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by close)
        self._process = subprocess.Popen(
            [python, "-m", "benchmarks.worker"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            cwd=ROOT,
            env=os.environ | {"JAX_PLATFORMS": "cpu"},
        )

    def start(self) -> "Worker":
        if missing := self._ask(self._task):
            raise NotInstalledError(missing)
        return self

    def __call__(self, units: int) -> float:
        seconds, self.peak_rss = self._ask(units)
        return float(seconds)

    def close(self) -> None:
        with self._process, self._log:
            self._process.kill()

    def _ask(self, message: object) -> Any:
        assert self._process.stdin and self._process.stdout
        try:
            _send(self._process.stdin, message)
            return pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            status = self._process.wait()
            self._log.seek(0)
            output = self._log.read().decode(errors="replace")
            raise WorkerError(f"{output}The worker exited with status {status}.") from None


def serve() -> None:
    # Whatever a library prints goes to the log and leaves the pipe to the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    if not any((ROOT / "pyacrl" / "native").glob("*.so")):  # then an installed pyacrl goes first
        sys.path.sort(key=lambda entry: entry == str(ROOT))

    contender, workload = pickle.load(sys.stdin.buffer)
    if missing := [name for name in contender.needs if find_spec(name) is None]:
        _send(replies, missing[0])
        return
    module, function = contender.setup.split(".")
    timer = wall_clock(
        getattr(import_module(f"benchmarks.contenders.{module}"), function)(workload)
    )
    _send(replies, None)
    with suppress(EOFError):  # the parent has gone
        while True:
            _send(replies, (timer(pickle.load(sys.stdin.buffer)), machine.peak_rss()))


if __name__ == "__main__":
    serve()
