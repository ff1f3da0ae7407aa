"""The vector env whose envs are in our workers."""

import contextlib
import functools
import itertools
import multiprocessing.connection
import threading
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.reduction import send_handle
from typing import IO, Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array

from pyacrl import machine
from pyacrl.envs.hosted.edits import Edits, GuardsAttributes
from pyacrl.envs.hosted.local import Env
from pyacrl.envs.hosted.workers.member import Description, Failure, name_span, serve
from pyacrl.envs.hosted.workers.processes import Processes, encode, send, start_method
from pyacrl.envs.hosted.workers.rows import HALF, MESSAGE, Rows, halves, nameless_file
from pyacrl.envs.hosted.workers.signals import Bell, Countdown
from pyacrl.envs.tally import Numbers
from pyacrl.spaces import action_layout, observation_layout

Endings = list[tuple[int, Numbers]]  # the envs whose episodes a step has ended with numbers


class WorkerEnvs(GuardsAttributes, VectorEnv[Any, Any, Any]):
    """Gymnasium's methods go through pipes. Training goes by `advance` and the shared `rows`."""

    holds_envs = True
    rows: Rows

    def __init__(
        self,
        make: Callable[[], Env],
        count: int,
        seed: int,
        workers: int,
        mode: AutoresetMode,
        known: Description | None = None,
    ) -> None:
        """Envs that are `known` start out stopped."""
        self._make, self.num_envs, self.autoreset_mode = make, count, mode
        bounds = [count * i // workers for i in range(workers + 1)]
        self._spans = [*itertools.starmap(range, itertools.pairwise(bounds))]
        self.halves = [
            *zip(*map(halves, self._spans), strict=True)
        ]  # each worker has a part of both
        self._talking = threading.RLock()  # A3C's callbacks may ask too
        self._orders: list[Any] = []
        self.edits: list[Edits] = []  # of each env
        self.moves = 0  # goes up whenever the envs may have moved
        self.revive: Callable[[], Any] = lambda: None  # gives what restarts stopped workers
        if known is None:
            self.start(seed)
        else:
            self._make_processes()
            self.stop()
            with nameless_file() as file:
                self._describe([known], file)
        self.is_built = True

    @property
    def processes(self) -> list[Any]:
        return self._workers.members

    @property
    def is_stopped(self) -> bool:
        return not self._workers.stop.still_active()

    @property
    def envs(self) -> Any:
        raise AttributeError(
            "the envs are in worker processes: use call, get_attr and set_attr, "
            "or keep them in this process with vectorization_mode='sync'"
        )

    def start(self, seed: int) -> None:
        self._make_processes()
        workers = self._workers
        with self._stopping_on_failure(), nameless_file() as file:
            for span, bell in zip(self._spans, self._bells, strict=True):
                parts = self._make, span, self.num_envs, seed, self.autoreset_mode
                work = functools.partial(serve, *parts)
                workers.start(name_span(span), work, bell, *self._countdowns)
            self._describe(workers.gather(_raise_failure), file)
            self._orders.append(self.rows.order)
            for pipe, process in zip(workers.pipes, workers.members, strict=True):
                send(pipe, "rows")
                send_handle(pipe, file.fileno(), process.pid)
            self.moves += 1
            self.follow(self.edits)

    def stop(self) -> None:
        self._workers.stop()

    def follow(self, edits: list[Edits]) -> None:
        """Where there are more envs than edits, these go round again."""
        if any(edits):
            each = [edits[i % len(edits)] for i in range(self.num_envs)]
            self._use("follow", self._split(each))

    def restart(self, seed: int | None, reads_masks: bool | None) -> bool:
        """Resets into the rows. Returns whether the envs give masks."""
        self.moves += 1
        answers = self._ask([("restart", seed, reads_masks)] * len(self._spans), _raise_failure)
        self._finished.clear()
        return any(answers)

    def advance(self, reward_size: int) -> Endings:
        """One step from the rows and into them."""
        with self._talking:
            self._order(reward_size, 0)
            return self._await(0, self._spans)

    def start_half(self, half: int) -> None:
        """The two take turns, from half 0 on, and both may be under way."""
        with self._talking:
            self._under_way.append(half)
            self._order(HALF, half)

    def finish_half(self, half: int) -> Endings:
        with self._talking:
            while half not in self._finished:
                self._settle_one()
            return self._finished.pop(half)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        if not isinstance(seed, list | tuple):
            seed = [None if seed is None else seed + i for i in range(self.num_envs)]
        return self._play("reset", [(*each, options) for each in self._split(seed)])

    def step(self, actions: Any) -> Any:
        return self._play("step", self._split(actions))

    def render(self) -> Any:
        return self.call("render")

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return self._use("call", [(name, args, kwargs)] * len(self._spans))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        values = values if isinstance(values, list | tuple) else [values] * self.num_envs
        self._use("set_attr", [(name, *each) for each in self._split(values)])

    np_random = property(lambda self: self.get_attr("np_random"))
    np_random_seed = property(lambda self: self.get_attr("np_random_seed"))

    def close_extras(self, **_: Any) -> None:
        try:
            if not self.is_stopped and all(each.is_alive() for each in self.processes):
                self._ask([("close",)] * len(self._spans), _raise_failure)  # however long it takes
        finally:
            self.stop()

    def _make_processes(self) -> None:
        context, count = multiprocessing.get_context(start_method()), len(self._spans)
        spare_cores = machine.thread_count(None) - count
        self._bells = [Bell(context, spare_cores >= 0) for _ in self._spans]
        self._countdowns = [Countdown(context, count, spare_cores > 0) for _ in self.halves]
        self._under_way: list[int] = []
        self._finished: dict[int, Endings] = {}
        self._orders = []
        self._workers = Processes(functools.partial(_ring, self._orders, self._bells))

    def _order(self, order: int, countdown: int) -> None:
        self.rows.order[0] = order
        self._countdowns[countdown].start()
        for bell in self._bells:
            bell.ring()

    def _await(self, countdown: int, spans: Sequence[range | slice]) -> Endings:
        rows, workers = self.rows, self._workers
        workers.wait(self._countdowns[countdown].bell.wait)
        vars(self)["moves"] += 1  # past the guard, which costs a microsecond
        while rows.has_failed[0]:  # endings may come before the failure
            first = multiprocessing.connection.wait(workers.pipes)[0]
            _raise_failure(workers.receive(workers.pipes.index(first)))
        endings = []
        for index, span in enumerate(spans):
            if rows.has_endings[span.start]:
                endings += workers.receive(index)
        return endings

    def _settle_one(self) -> None:
        half = self._under_way.pop(0)
        self._finished[half] = self._await(half, self.halves[half])

    def _describe(self, found: list[Description], file: IO[bytes]) -> None:
        first = found[0]
        if any(each.spaces != first.spaces for each in found):
            raise ValueError(f"the envs of {first.name} do not all have the same spaces")
        if len({each.has_scores for each in found}) > 1:
            raise ValueError(f"only some envs of {first.name} have wrappers that hide their score")
        self.description, self.render_mode = first, first.render_mode
        self.metadata = first.metadata | {"autoreset_mode": self.autoreset_mode}
        self.single_observation_space, self.single_action_space = first.spaces
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        layouts = observation_layout(first.spaces[0]), action_layout(first.spaces[1])
        self.rows = Rows(file.fileno(), self.num_envs, *layouts)

    def _split(self, values: Any) -> list[tuple[Any]]:
        if len(values) != self.num_envs:
            raise ValueError(f"{self.num_envs} envs need a value each, not {len(values)}")
        return [(values[span.start : span.stop],) for span in self._spans]

    def _play(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> tuple[Any, ...]:
        self.moves += 1
        observations, *columns, infos = zip(*self._use(method, arguments), strict=True)
        space, info = self.single_observation_space, dict[str, Any]()
        for i, each in enumerate(infos):
            info = self._add_info(info, each, i)
        empty: Any = create_empty_array(space, self.num_envs)
        return concatenate(space, observations, empty), *map(np.array, columns), info

    def _use(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> tuple[Any, ...]:
        """For the user's code. An error of the envs' own leaves the workers as they are."""
        with self._talking:
            answers = self._ask([("use", method, *each) for each in arguments], lambda _: None)
            for answer in answers:
                if isinstance(answer, Failure):
                    raise answer.error(as_it_was=True)
            results, edits, moves = zip(*answers, strict=True)
            self.edits = [*itertools.chain(*edits)]
            self.moves += any(moves)
        return tuple(itertools.chain(*filter(None, results)))

    def _ask(self, requests: Sequence[tuple[Any, ...]], check: Callable[[Any], None]) -> list[Any]:
        messages = [*map(encode, requests)]
        with self._talking:
            if self.is_stopped and (restart := self.revive()):
                restart()
            if self.is_stopped:
                raise RuntimeError("the envs are closed")
            with self._stopping_on_failure():
                while self._under_way:
                    self._settle_one()
                _ring(self._orders, self._bells)
                for pipe, message in zip(self._workers.pipes, messages, strict=True):
                    with contextlib.suppress(ConnectionError):  # `gather` tells how it died
                        pipe.send_bytes(message)
                return self._workers.gather(check)

    @contextlib.contextmanager
    def _stopping_on_failure(self) -> Iterator[None]:
        """Answers that are still to come would be taken for those to the next request."""
        try:
            yield
        except BaseException:
            self.stop()
            raise


def _ring(orders: list[Any], bells: list[Bell]) -> None:
    """Sends the workers to their pipes. Until there are rows, they are there already."""
    for order in orders:
        order[0] = MESSAGE
    for bell in bells:
        bell.ring()


def _raise_failure(answer: object) -> None:
    if isinstance(answer, Failure):
        raise answer.error(as_it_was=False)
