"""What runs in a worker process: a `LocalBatch` of some of the envs, on the shared rows."""

import contextlib
import pickle
import traceback
from collections.abc import Callable
from multiprocessing.reduction import recv_handle
from typing import Any, NamedTuple

from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import iterate

from pyacrl.arrays import HOST
from pyacrl.envs.hosted.edits import Edits
from pyacrl.envs.hosted.infos import split_info
from pyacrl.envs.hosted.local import Env, LocalBatch
from pyacrl.envs.hosted.streams import seed_global_streams
from pyacrl.envs.hosted.workers.processes import encode, send
from pyacrl.envs.hosted.workers.rows import HALF, MESSAGE, Rows, halves
from pyacrl.envs.hosted.workers.signals import Bell, Countdown
from pyacrl.envs.tally import Numbers


class Failure(NamedTuple):
    """An exception on its way to the caller. Not every one can be pickled."""

    pickled: bytes | None
    words: str
    trace: str
    is_refusal: bool  # one of our own checks raised it

    @classmethod
    def of(cls, error: BaseException, who: str) -> "Failure":
        pickled = None
        with contextlib.suppress(Exception):
            pickled = encode(error)
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        is_refusal = frame.f_globals.get("__name__", "").startswith("pyacrl.")
        words = f"{who} raised {type(error).__name__}: {error}"
        return cls(pickled, words, "".join(traceback.format_exception(error)), is_refusal)

    def error(self, as_it_was: bool) -> Exception:
        error: Exception = RuntimeError(self.words)
        if self.pickled and (as_it_was or self.is_refusal):
            with contextlib.suppress(Exception):
                error = own if isinstance(own := pickle.loads(self.pickled), Exception) else error
        error.add_note(f"in its worker process:\n{self.trace}")
        return error


class Description(NamedTuple):
    name: str
    spaces: tuple[Any, Any]
    metadata: dict[str, Any]
    render_mode: str | None
    has_scores: bool

    @classmethod
    def of(cls, batch: LocalBatch) -> "Description":
        spaces, envs = (batch.observation_space, batch.action_space), batch.envs
        return cls(batch.name, spaces, envs.metadata, envs.render_mode, batch.scores is not None)


class Member:
    """The caller asks for its public methods by name."""

    def __init__(
        self, make: Callable[[], Env], span: range, count: int, seed: int, mode: AutoresetMode
    ) -> None:
        seeds = iter(span)

        def make_seeded() -> Env:
            seed_global_streams(seed + next(seeds))
            return make()

        self.batch = LocalBatch(make_seeded, len(span), span.start, count)
        self._own, self._envs = slice(span.start, span.stop), self.batch.envs
        self._envs.autoreset_mode = mode
        self.endings: list[tuple[int, Numbers]] = []  # of the last step
        self.batch.on_ending = self._note_ending
        self._halves, self.turn = halves(range(len(span))), 0

    def share(self, file: int, count: int) -> Rows:
        batch, own = self.batch, self._own
        self._rows = rows = Rows(file, count, batch.observation_layout, batch.action_layout)
        batch.observations, batch.finals = rows.observations[own], rows.finals[own]
        batch.stages = rows.stages[own].data
        if batch.scores is not None:
            batch.scores, batch.game_ends = rows.scores[own], rows.game_ends[own]
        ends = rows.terminated[own], rows.truncated[own]
        self._step_rows = {k: (rows.actions[own], x[own], *ends) for k, x in rows.rewards.items()}
        return rows

    def restart(self, seed: int | None, reads_masks: bool | None) -> bool:
        """Returns whether the envs give masks."""
        self._resume()
        self.turn = 0
        self.batch.prepare(HOST, reads_masks)
        if reads_masks:
            self.batch.masks = self._rows.masks[self._own]
        if seed is not None:
            seed_global_streams(seed := seed + self._own.start)
        self.batch.reset(seed)
        return self.batch.gives_masks

    def advance(self, order: int) -> None:
        self._resume()
        self.endings.clear()
        self.batch.stepped = stepped = self._halves[self.turn] if order == HALF else slice(0, None)
        self.batch.step(*self._step_rows[4 if order == HALF else order])
        self._rows.has_endings[self._own.start + stepped.start] = bool(self.endings)
        self.turn ^= order == HALF

    def follow(self, edits: list[Edits]) -> None:
        for log, each in zip(self._envs.edit_logs, edits, strict=True):
            log.apply(each)

    def use(self, method: str, *arguments: Any) -> tuple[Any, list[Edits], bool]:
        """For the user's code. Also gives the edits so far, and whether the envs have moved."""
        if not self.batch.is_paused:  # only now, so that a callback alone costs no message
            self.batch.pause()
        return getattr(self, method)(*arguments), self.batch.edits(), self.batch.was_moved()

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        return self._envs.call(name, *args, **kwargs)

    def set_attr(self, name: str, values: list[Any]) -> tuple[()]:
        self._envs.set_attr(name, values)
        return ()

    def reset(self, seeds: list[int | None], options: dict[str, Any] | None) -> list[Any]:
        if seeds[0] is not None:
            seed_global_streams(seeds[0])
        if options and "reset_mask" in options:
            options["reset_mask"] = options["reset_mask"][self._own]
            if not options["reset_mask"].any():  # which Gymnasium refuses
                return [(each, {}) for each in vars(self._envs)["_env_obs"]]
        return self._by_env(*self._envs.reset(seed=seeds, options=options))

    def step(self, actions: Any) -> list[Any]:
        return self._by_env(*self._envs.step(actions))

    def close(self) -> None:
        self._envs.close()

    def _by_env(self, observations: Any, *rest: Any) -> list[Any]:
        each, infos = iterate(self._envs.observation_space, observations), rest[-1]
        return [*zip(each, *rest[:-1], split_info(infos, self.batch.num_envs), strict=True)]

    def _note_ending(self, env: int, numbers: Numbers) -> None:
        if numbers:
            self.endings.append((self._own.start + env, numbers))

    def _resume(self) -> None:
        if self.batch.is_paused:
            self.batch.resume()


def name_span(span: range) -> str:
    return f"env {span[0]}" if len(span) == 1 else f"envs {span[0]} to {span[-1]}"


def serve(
    make: Callable[[], Env],
    span: range,
    count: int,
    seed: int,
    mode: AutoresetMode,
    pipe: Any,
    bell: Bell,
    *countdowns: Countdown,
) -> None:
    """After a failure it stays until it is dismissed, so that none is taken for a death."""
    try:
        member = Member(make, span, count, seed, mode)
        send(pipe, Description.of(member.batch))
    except Exception as error:
        send(pipe, Failure.of(error, name_span(span)))
        pipe.poll(None)
        return
    with contextlib.closing(member):
        if pickle.loads(pipe.recv_bytes()) is None:
            return
        rows = member.share(recv_handle(pipe), count)
        while bell.wait():
            if (order := rows.order[0]) != MESSAGE:
                countdown = countdowns[member.turn if order == HALF else 0]
                try:
                    member.advance(order)
                except BaseException as error:
                    rows.has_failed[0] = True
                    for each in countdowns:
                        each.bell.ring()
                    send(pipe, Failure.of(error, f"env {member.batch.current}"))
                else:
                    countdown.arrive()
                    if member.endings:  # only now, since a full pipe waits for the caller
                        pipe.send_bytes(pickle.dumps(member.endings))
                continue
            message = pipe.recv_bytes()
            try:
                if (request := pickle.loads(message)) is None:
                    return
                send(pipe, getattr(member, request[0])(*request[1:]))
            except BaseException as error:
                who = name_span(span) if member.batch.is_paused else f"env {member.batch.current}"
                send(pipe, Failure.of(error, who))
