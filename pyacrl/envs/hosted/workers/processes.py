"""Starts worker processes, waits for their answers, and ends them."""

import contextlib
import gc
import logging
import multiprocessing.connection
import multiprocessing.util
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import gymnasium

from pyacrl.envs.hosted.workers.stuck import standstill

logger = logging.getLogger("pyacrl")

PATIENCE = 0.5  # seconds
_LOOK = 0.1  # seconds between two looks at workers that have not answered
_STILL_LOOKS = 50  # counted, not timed, since the caller may have been suspended with them
_SILENCE = 60.0  # seconds before the first word about a slow answer


def start_method() -> str:
    # Python 3.14's forkserver would lose all that was set up since the start, and run a script
    # with no __main__ guard again. So only a user's choice of spawn keeps us from forking.
    return "spawn" if multiprocessing.get_start_method(allow_none=True) == "spawn" else "fork"


def encode(message: object) -> bytes:
    return bytes(cloudpickle.dumps(message))


def send(pipe: Any, message: object) -> None:
    pipe.send_bytes(encode(message))


def death(who: str, code: int) -> RuntimeError:
    cause = f"exit code {code}" if code >= 0 else signal.strsignal(-code)
    return RuntimeError(f"the worker process of {who} died: {cause}")


def end(processes: Sequence[Any], pipes: Sequence[Any]) -> None:
    """Call when they have been told to. Those that do not are killed."""
    deadline = time.monotonic() + PATIENCE
    try:
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()
        for pipe in pipes:
            pipe.close()


class Processes:
    """They end with `stop`, with this object, or with the process that started them."""

    def __init__(self, dismiss: Callable[[], None] = lambda: None) -> None:
        """`dismiss` tells them to end by themselves."""
        self.members: list[Any] = []
        self.pipes: list[Any] = []
        parts = dismiss, self.members, self.pipes
        self.stop = multiprocessing.util.Finalize(self, _stop, parts, exitpriority=0)

    def start(self, who: str, work: Callable[..., None], *handles: Any) -> None:
        """Calls `work` with a pipe and `handles`, which are multiprocessing's own objects."""
        context: Any = multiprocessing.get_context(method := start_method())
        job = encode((work, dict(gymnasium.registry))) if method == "spawn" else work
        ours, theirs = context.Pipe()
        self.pipes.append(ours)
        with theirs:
            arguments = os.getpid(), job, theirs, *handles
            process = context.Process(target=_run, args=arguments, name=who, daemon=True)
            process.start()
        self.members.append(process)

    def wait(self, has_come: Callable[[float], object]) -> None:
        """Until `has_come`, which takes a timeout, is true. Raises if a worker never will."""
        start, silence, looks = time.monotonic(), _SILENCE, 0
        stands: dict[Any, tuple[Any, int]] = {}
        while not has_come(_LOOK):
            looks += 1
            for process in self.members:
                if (code := process.exitcode) is not None:
                    raise death(process.name, code)
                if looks % 10 == 0:  # reading /proc takes a while
                    now, (before, since) = standstill(process.pid), stands.get(process, (None, 0))
                    if now is None or now != before:
                        stands[process] = now, looks
                    elif looks - since >= _STILL_LOOKS:
                        raise RuntimeError(
                            f"the worker process of {process.name} is stuck: {now[0]}"
                        )
            if (waited := time.monotonic() - start) > silence:
                silence *= 2
                logger.warning(
                    f"an env in a worker process has taken {waited:.0f} s so far. If it is stuck, "
                    "Ctrl-C ends the workers and keeps what has been learnt"
                )

    def receive(self, index: int) -> Any:
        try:
            return pickle.loads(self.pipes[index].recv_bytes())
        except (EOFError, ConnectionError):
            process = self.members[index]
            process.join(PATIENCE)  # its pipe closes a moment before it has an exit code
            raise death(process.name, process.exitcode or 0) from None

    def gather(self, check: Callable[[Any], None]) -> list[Any]:
        """One answer from each. `check` sees them as they come, and may raise."""
        answers: dict[int, Any] = {}
        pending = {pipe: i for i, pipe in enumerate(self.pipes)}

        def have_come(timeout: float) -> bool:
            while pending and (ready := multiprocessing.connection.wait([*pending], timeout)):
                for i in sorted(map(pending.pop, ready)):
                    answers[i] = self.receive(i)
                    check(answers[i])
            return not pending

        self.wait(have_come)
        return [answers[i] for i in range(len(answers))]


def _stop(dismiss: Callable[[], None], processes: list[Any], pipes: list[Any]) -> None:
    dismiss()
    for pipe in pipes:
        with contextlib.suppress(OSError):
            os.set_blocking(pipe.fileno(), False)
            send(pipe, None)
    end(processes, pipes)


def _run(parent: int, job: Any, *handles: Any) -> None:
    # The parent decides what signals to the whole group do, and may need us to save the run.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if callable(signal.getsignal(signal.SIGTERM)):
        signal.signal(signal.SIGTERM, lambda *_: None)  # an env's own programs would inherit IGN
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    gc.freeze()  # or a collection would copy every page of the parent's objects
    if isinstance(job, bytes):  # a spawned process lacks the ids that the parent has registered
        job, specs = pickle.loads(job)
        gymnasium.registry.update(specs)
    if torch := sys.modules.get("torch"):  # a fork does not copy its threads
        torch.set_num_threads(1)
    job(*handles)


def _end_with(parent: int) -> None:
    """A pipe would not tell: whatever the parent has forked since holds its end too."""
    while os.getppid() == parent:
        time.sleep(PATIENCE)
    os._exit(1)
