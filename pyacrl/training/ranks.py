"""The processes of a data-parallel job, and how they stay in step.

Every exchange starts with a meeting, at which each rank says what it is doing. A rank that has
failed says that instead. So all ranks stop at the same point, and none is left waiting.
"""

import atexit
import contextlib
import functools
import signal
import threading
import zlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from pyacrl import machine

T = TypeVar("T")

_ROOM = 12  # numbers that a rank can bring to a meeting
_FAILED, _INTERRUPTED = "failed: ", "was interrupted"


class Ranks:
    """One process on its own."""

    rank, size = 0, 1

    def together(self, task: str) -> contextlib.AbstractContextManager[None]:
        """A block that every rank runs. An exception on any of them ends it on all."""
        return contextlib.nullcontext()

    def collect(self, task: str, value: T) -> list[T]:
        """Each rank's value."""
        return [value]

    def share(self, name: str, total: int) -> int:
        if total % self.size:
            raise ValueError(
                f"{name} is the whole job's, and {total} cannot be shared equally among "
                f"{self.size} ranks: make it a multiple of {self.size}"
            )
        return total // self.size

    def require_same(self, values: dict[str, Any], advice: str = "") -> None:
        first, *others = self.collect("comparing settings", values)
        for rank, other in enumerate(others, 1):
            for name in first | other:
                if (here := first.get(name)) != (there := other.get(name)):
                    raise ValueError(
                        f"{name} is {here!r} on rank 0, but {there!r} on rank {rank}{advice}"
                    )


class Group(Ranks):
    """The ranks of torch's default process group."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        has_host = "cpu:" in dist.get_backend_config()
        world: Any = dist.group.WORLD
        # A new group would wait for 30 minutes. The job's store has the timeout that the user gave.
        timeout = world.get_group_store().timeout
        self._host = None if has_host else dist.new_group(backend="gloo", timeout=timeout)
        self._held: BaseException | None = None  # what a signal handler raised
        self._is_exchanging = self._is_lost = False
        self._known_to_all: BaseException | None = None
        self._depth = 0  # a callback may make or load another agent

    @contextlib.contextmanager
    def together(self, task: str) -> Iterator[None]:
        with self._holding_signals():
            self._depth += 1
            try:
                self.meet(f"starting to {task}")
                yield
                self.meet(f"ceasing to {task}")
            except BaseException as error:
                if error is not self._known_to_all and not self._is_lost:
                    self._announce(error)
                raise
            finally:
                self._depth -= 1
                if not self._depth:
                    self._known_to_all = None

    def meet(self, task: str, *numbers: float) -> list[list[float]]:
        """Each rank's numbers."""
        self._raise_held()
        with self._exchanging():
            return self._meet(task, numbers)

    def collect(self, task: str, value: T) -> list[T]:
        self._raise_held()
        with self._exchanging():
            self._meet(task)
            return self._gather_objects(value)

    @contextlib.contextmanager
    def exchange(self, task: str | None, *numbers: float) -> Iterator[list[list[float]]]:
        """A meeting, and then a block for `add_up`, `gather` and `copy_first` that cannot fail.

        With no `task` there is no meeting, so nothing may have failed since the last one.
        """
        if task is not None:
            self._raise_held()
        with self._exchanging():
            yield [] if task is None else self._meet(task, numbers)

    def add_up(self, tensor: Tensor) -> None:
        self._in_place(dist.all_reduce, tensor)

    def copy_first(self, tensor: Tensor) -> None:
        """Overwrites each rank's tensor with rank 0's."""
        self._in_place(functools.partial(dist.broadcast, src=0), tensor)

    def gather(self, row: Tensor) -> Tensor:
        """Each rank's row, on the CPU."""
        table = torch.empty(self.size, len(row), dtype=row.dtype, device="cpu")
        dist.all_gather(list(table), row.cpu(), self._host)
        return table

    def _in_place(self, collective: Callable[..., Any], tensor: Tensor) -> None:
        carried = (tensor if tensor.is_cuda else tensor.cpu()).contiguous()
        collective(carried, group=None if tensor.is_cuda else self._host)
        tensor.copy_(carried)

    def _gather_objects(self, value: T) -> list[T]:
        values = [value] * self.size
        dist.all_gather_object(values, value, self._host)
        return values

    def _meet(self, task: str, numbers: tuple[float, ...] = ()) -> list[list[float]]:
        said = [zlib.crc32(task.encode(errors="replace")), *numbers, *[0] * (_ROOM - len(numbers))]
        table = self.gather(torch.tensor(said, dtype=torch.float64, device="cpu")).tolist()
        if any(row[0] != said[0] for row in table):
            self._known_to_all = _discord(self._gather_objects(task))
            raise self._known_to_all
        return [row[1 : 1 + len(numbers)] for row in table]

    def _announce(self, error: BaseException) -> None:
        is_interrupt = isinstance(error, KeyboardInterrupt)
        news = _INTERRUPTED if is_interrupt else f"{_FAILED}{type(error).__name__}: {error}"
        with contextlib.suppress(RuntimeError, KeyboardInterrupt), self._exchanging():
            self._meet(news)
        self._known_to_all = error

    @contextlib.contextmanager
    def _exchanging(self) -> Iterator[None]:
        if self._is_lost:
            raise RuntimeError("this job has lost a rank: start it again from a checkpoint")
        self._is_exchanging = True
        try:
            yield
        except RuntimeError as error:
            if error is self._known_to_all:
                raise
            self._is_lost = True
            cause = str(error).partition("\n")[0]
            raise RuntimeError(f"rank {self.rank} lost touch with another rank: {cause}") from error
        finally:
            self._is_exchanging = False

    @contextlib.contextmanager
    def _holding_signals(self) -> Iterator[None]:
        """Ctrl-C waits for the next meeting, so that no rank misses a step. A second does not."""

        def hold(handler: Callable[..., object], *arguments: Any) -> None:
            try:
                handler(*arguments)
            except BaseException as error:
                if self._held is not None and not self._is_exchanging:
                    self._held = None
                    raise
                self._held = error

        with contextlib.ExitStack() as undo:
            undo.callback(self._raise_held)
            is_main = threading.current_thread() is threading.main_thread()
            for number in (signal.SIGINT, signal.SIGTERM) if is_main else ():
                if callable(handler := signal.getsignal(number)):
                    undo.callback(signal.signal, number, handler)
                    signal.signal(number, functools.partial(hold, handler))
            yield

    def _raise_held(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            raise held


def _discord(tasks: list[str]) -> BaseException:
    for rank, task in enumerate(tasks):
        if task == _INTERRUPTED:
            return KeyboardInterrupt(f"rank {rank} {task}")
        if task.startswith(_FAILED):
            return RuntimeError(f"rank {rank} {task}")
    rank = next(rank for rank, task in enumerate(tasks) if task != tasks[0])
    return RuntimeError(
        f"the ranks are out of step: rank 0 is {tasks[0]}, but rank {rank} is {tasks[rank]}. "
        "An agent that one rank uses alone needs distributed=False"
    )


def job_size() -> int:
    """How many ranks there are, whether or not they have met yet."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return machine.launched_ranks()


def join(is_wanted: bool = True) -> Ranks:
    """The job's ranks. Starts the process group that torchrun describes, unless the user has."""
    if not is_wanted or job_size() == 1:
        return Ranks()
    if not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        atexit.register(_leave)
    return _group_of(dist.group.WORLD)


@functools.lru_cache(maxsize=1)
def _group_of(_world: object) -> Group:
    return Group()


def _leave() -> None:
    _group_of.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
