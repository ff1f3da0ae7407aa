"""The one interface through which every kind of env is trained on and evaluated."""

import abc
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Self

from gymnasium.vector import VectorEnv

from pyacrl.arrays import HOST, Array, Place
from pyacrl.envs.tally import Tally
from pyacrl.spaces import action_layout, observation_layout

Vector = VectorEnv[Any, Any, Any]


class EnvsMoved(Exception):
    """A step has shown that someone else has reset or stepped the envs."""


class EnvBatch(abc.ABC):
    """Envs that step together. One that ends starts its next episode by itself.

    The order is `probe`, `prepare`, and then `reset` and `step` between `resume` and `pause`.
    """

    # What it declares.
    name: str
    gives_masks = False  # known after `probe`, like the next three
    device = "cpu"
    gives_tensors = has_statistics = False
    place: Place = HOST  # of the arrays that `step` takes
    has_gaps = False  # a step may only reset an env, and is then no experience
    players = 1  # rows of each env; `width` and `copy` count envs, and `num_envs` counts rows
    width = 1  # how many copies evaluation steps side by side
    widest = 0  # or, where a seed is seen to decide an episode, as many as pay up to this
    may_carry_on = False  # its envs are users' code, which may keep state from episode to episode
    core: Any = None  # lets kernels step it, and look its masks up in `mask_table`
    mask_table: tuple[Array, Array] | None = None
    make_copy: Callable[..., "EnvBatch"] | None = None  # takes count, seed and threads

    # Once staggered, `step` calls any `ahead` when the early half has its next observations and
    # masks. That half starts at once on the actions returned, and ignores the next step's.
    ahead: Callable[[], Array] | None = None

    reads_masks: bool | None = False  # as `prepare` was told

    # Where it stands, as a buffer stores that. These last until the next `reset` or `step`.
    observations: Array = None
    masks: Array | None = None
    finals: Array = None  # with a `core`, where kernels leave final observations
    fillers: Array | None = None  # envs that the last step only reset; None if there are none
    # Where wrappers change them for training: the last step's own rewards and endings.
    scores: Array | None = None
    game_ends: Array | None = None
    tally: Tally  # of the last infos of the episodes that its steps have ended

    def __init__(self, envs: Vector) -> None:
        self.envs, self.num_envs = envs, envs.num_envs
        self.is_owned = False  # it was made here, and is closed here
        self.is_paused = True
        self.observation_space: Any = envs.single_observation_space
        self.action_space: Any = envs.single_action_space
        self.observation_layout = observation_layout(self.observation_space)
        self.action_layout = action_layout(self.action_space)

    @abc.abstractmethod
    def probe(self, seed: int) -> None:
        """Finds out `gives_masks` and `device`, which may take a reset."""

    @abc.abstractmethod
    def prepare(self, place: Place, reads_masks: bool | None) -> None:
        """`place` is where observations are wanted. With None, the envs must give no masks."""

    @abc.abstractmethod
    def reset(self, seed: int | None) -> None:
        """Env i starts from seed + i."""

    @abc.abstractmethod
    def step(self, actions: Array, rewards: Array, terminated: Array, truncated: Array) -> Array:
        """Takes a policy's actions, and fills the other three rows.

        Returns where truncated episodes stopped, or None if there surely are none.
        """

    def rest(self, is_done: Array) -> None:  # noqa: B027
        """Until the next reset, `step` may leave out those rows, and others as their games end.

        That saves time, and an env that counts its resets sees only the ones that begin an episode.
        """

    def land_in(self, rows: Array) -> None:  # noqa: B027
        """Offers memory to keep `observations` in, from which a card can fetch them."""

    def stagger(self) -> Array | None:
        """Splits the envs in two, if one half can step while the other is acted for.

        Returns the numbers of the early half. Call it before a reset.
        """
        return None

    def masks_at(self, observations: Array) -> Array | None:
        """The masks that go with those observations, where they alone decide."""
        return None

    def end_rollout(self) -> None:  # noqa: B027
        """Call when the steps so far have been learnt from."""

    def resume(self) -> None:
        """Call when control comes from the user's code."""
        self.is_paused = False

    def pause(self) -> None:
        """Call before it goes back."""
        self.is_paused = True

    @abc.abstractmethod
    def was_moved(self) -> bool:
        """Whether someone has reset or stepped the envs since `pause`."""

    @property
    def identity(self) -> set[int]:
        """Two batches that step the same envs have a number in common here."""
        return {id(self.envs.unwrapped)}

    @property
    def time_limit(self) -> int:
        """The most steps of an episode, or 0 if no limit is known."""
        return 0

    @property
    def is_closed(self) -> bool:
        return self.envs.closed

    def owned(self) -> Self:
        self.is_owned = True
        return self

    def copy(self, count: int, seed: int, threads: int | None = None) -> "EnvBatch | None":
        """New envs like these as they are now, or None if these exist only once."""
        batch = self.make_copy(count, seed, threads) if self.make_copy else None
        if batch is not None and (shared := batch.identity & self.identity):
            self.make_copy = None  # the function gave the very same env again
            self.disown(shared)
            return None
        if batch is not None:
            batch.follow(self)
        return batch

    def disown(self, identity: set[int]) -> None:
        """Those envs have turned out to be the user's."""
        self.is_owned = False

    def edits(self) -> list[Any]:
        """What the user has set on each env since it was made."""
        return []

    def follow(self, original: "EnvBatch") -> None:  # noqa: B027
        """Takes up the edits of the batch that this is a copy of."""

    def guarding_files(self) -> contextlib.AbstractContextManager[bool]:
        """Envs made meanwhile cannot harm the files that these write to. Gives whether any are."""
        return contextlib.nullcontext(False)

    @contextlib.contextmanager
    def evaluating(self, learnt: dict[str, Any]) -> Iterator[None]:
        """Meanwhile the envs normalise by `learnt`, the training envs' `statistics`."""
        self.require_wrappers_for(learnt)
        self.resume()
        try:
            yield
        finally:
            self.pause()

    def task(self) -> dict[str, Any] | None:
        """Data from which a checkpoint can make these envs again, if there is any."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """With a `core`, all that stepping changes."""
        raise NotImplementedError

    def load_state_dict(self, state: dict[str, Any]) -> None:
        raise NotImplementedError

    def statistics(self) -> dict[str, Any]:
        """Those of any normalising wrappers, which a policy depends on."""
        return {}

    def load_statistics(self, saved: dict[str, Any]) -> None:
        self.require_wrappers_for(saved)

    def require_wrappers_for(self, learnt: dict[str, Any]) -> None:
        if "obs_rms" in learnt and "obs_rms" not in self.statistics():
            raise ValueError(
                f"the policy was trained under NormalizeObservation, and {self.name} has no such "
                "wrapper to take its statistics: wrap it as the training env was"
            )

    def close(self) -> None:
        if self.is_owned:
            self.envs.close()
