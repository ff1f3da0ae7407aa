"""Gymnasium's envs in this process, stepped one by one."""

import gc
import itertools
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from pyacrl import machine
from pyacrl.arrays import BOOL, HOST, Array, Place
from pyacrl.envs import masks
from pyacrl.envs.batch import EnvBatch
from pyacrl.envs.hosted import logs
from pyacrl.envs.hosted.batch import NO_MASK, UNEXPECTED_MASK, HostedBatch
from pyacrl.envs.hosted.edits import EditLog, Edits, GuardsAttributes
from pyacrl.envs.hosted.scores import Taps
from pyacrl.envs.tally import Numbers, numbers_in
from pyacrl.spaces import ActionDecoder

Env = gymnasium.Env[Any, Any]

_REACH, _BREADTH = 8, 10_000  # of the search in `held_envs`
_WEIGHED = 33  # envs that show how much memory each one takes
_WIDEST = 32
_GOES_ON, _IN_ITS_LAST_GAME, _RESTS = range(3)
_LARGEST = float(np.finfo(np.float32).max)
_NUMBERS = (float, int, np.float32)


def name_of(env: Any) -> str:
    return str(getattr(getattr(env, "spec", None), "id", type(env).__name__))


def stages_of(is_done: Array) -> Array:
    return np.where(is_done, _RESTS, _IN_ITS_LAST_GAME).astype(np.uint8)


def held_envs(make: object) -> set[int]:
    """The ids of envs that a function already has within reach, as `lambda: env` does."""
    found, reached = set[int](), [make]
    for _ in range(_REACH):
        within: list[object] = []
        for node in reached[:_BREADTH]:
            if isinstance(node, gymnasium.Env | VectorEnv):
                found.add(id(node.unwrapped))
            elif isinstance(node, FunctionType):
                within += [node.__globals__.get(name) for name in node.__code__.co_names]
                within += [*(node.__closure__ or ()), node.__defaults__, node.__kwdefaults__]
            elif not isinstance(node, ModuleType | type):
                within += gc.get_referents(node)
        reached = within
    return found


class LocalEnvs(GuardsAttributes, SyncVectorEnv):
    """Closes only those of its envs that were made for it."""

    def __init__(self, envs: list[Env], borrowed: set[int]) -> None:
        each, self.borrowed = iter(envs), borrowed
        super().__init__([lambda: next(each)] * len(envs), autoreset_mode=AutoresetMode.DISABLED)
        self.edit_logs = [EditLog(env) for env in envs]
        self.is_built = True

    def set_attr(self, name: str, values: Any) -> None:
        super().set_attr(name, values)
        for log in self.edit_logs:
            log.note_one(name)

    def close_extras(self, **_: Any) -> None:
        for env in self.envs:
            if id(env.unwrapped) not in self.borrowed:
                env.close()


class LocalBatch(HostedBatch):
    """Leaves the vector env's own `step` aside, which costs half as much as a MuJoCo step."""

    envs: LocalEnvs
    may_carry_on = True

    def __init__(self, make: Callable[[], Env], count: int, first: int = 0, whole: int = 0) -> None:
        """It may be a part of a batch of `whole` envs, from number `first` on."""
        self._other_logs, borrowed, made = logs.open_logs(), held_envs(make), list[Env]()
        for i in range(count):
            if i == 1:  # the first may load what they all share
                before = machine.resident_memory()
            elif i == _WEIGHED:
                each = (machine.resident_memory() - before) // (i - 1)
                total = whole or count
                HOST.require_memory(each * total, f"a batch of {total:,} envs")
            made.append(make())
            if i and made[i].unwrapped is made[0].unwrapped:
                break
        if len({id(one.unwrapped) for one in made}) < count:
            raise ValueError(f"num_envs={count} needs a function that makes a new env on each call")
        self._taps = taps = Taps(made)
        envs, name = LocalEnvs(made, borrowed), name_of(made[0].unwrapped)
        super().__init__(envs, name, made[0], taps if taps.is_needed else None)
        layout = self.observation_layout
        self._members = [(i, env, masks.single_method(env)) for i, env in enumerate(made)]
        self.stepped = slice(0, None)  # the envs that `step` moves
        self.stages = np.zeros(count, np.uint8).data  # each env's, as `rest` sets them
        self.widest = min(count, _WIDEST)
        self.observations, self.finals = np.zeros((2, count, *layout.shape), layout.dtype)
        self._plain = None if layout.parts else (layout.shape, layout.dtype)
        self._plain_mask = (self.action_layout.choices,), BOOL
        self._decode, self._first, self._index = ActionDecoder(self.action_space), first, 0
        self.on_ending: Callable[[int, Numbers], None] = self.tally.add

    @property
    def current(self) -> int:
        """The env that is stepping, or was last."""
        return self._first + self._index

    def probe(self, seed: int) -> None:
        super().probe(seed)
        self._logs = logs.open_logs() - self._other_logs
        self.pause()

    def resume(self) -> None:
        self.edits()
        super().resume()

    def pause(self) -> None:
        super().pause()
        for log in self.envs.edit_logs:
            log.mark()

    @property
    def identity(self) -> set[int]:
        return {id(env.unwrapped) for env in self.envs.envs}

    def disown(self, identity: set[int]) -> None:
        self.envs.borrowed |= identity

    def edits(self) -> list[Edits]:
        if self.is_paused:
            for log in self.envs.edit_logs:
                log.note(self.was_moved)
        return [log.edits for log in self.envs.edit_logs]

    def follow(self, original: EnvBatch) -> None:
        for log, edits in zip(self.envs.edit_logs, itertools.cycle(original.edits())):
            log.apply(edits)

    def prepare(self, place: Place, reads_masks: bool | None) -> None:
        super().prepare(place, reads_masks)
        shape = self.num_envs, self.action_layout.choices
        self.masks = np.zeros(shape, bool) if reads_masks else None

    def rest(self, is_done: Array) -> None:
        self.stages[:] = stages_of(is_done).data

    def land_in(self, rows: Array) -> None:
        rows[...], self.observations = self.observations, rows

    def _reset(self, seed: int | None) -> None:
        for i, env, method in self._members:
            self._index, self.stages[i] = i, _GOES_ON
            observation, info = env.reset(seed=None if seed is None else seed + i)
            self._observe(i, observation)
            self.gives_masks |= method is not None or masks.KEY in info
            self._mask(i, method, info)
        self._require_choices(slice(0, None))

    def _step(self, actions: Array, rewards: Array, terminated: Array, truncated: Array) -> Array:
        actions, finals, stages = self._decode.each(actions), None, self.stages
        for i, env, method in self._members[self.stepped]:
            if stages[i] == _RESTS:
                continue
            self._index = i
            observation, reward, ends, is_cut, info = env.step(actions[i])
            if not (isinstance(reward, _NUMBERS) and abs(float(reward)) < _LARGEST):
                reward = HOST.convert(reward, rewards.dtype, (), "the reward").item()
            rewards[i], terminated[i], truncated[i] = reward, bool(ends), bool(is_cut)
            if is_cut:
                finals = self.finals
                finals[i] = self.observation_layout.stored(observation, ())
            if ends or is_cut:
                last = numbers_in(info)  # now, since the reset may fill the same dict
                if stages[i] == _IN_ITS_LAST_GAME and self._taps.each[i].is_over(is_cut):
                    stages[i] = _RESTS
                else:
                    observation, info = env.reset()
                if self._scorer is None or self._score_one(i, rewards[i], True, is_cut):
                    self.on_ending(i, last)
                if stages[i] == _RESTS:
                    continue
            elif self._scorer is not None and self._score_one(i, rewards[i], False, False):
                self.on_ending(i, numbers_in(info))  # a wrapper has hidden the end of a game
            self._observe(i, observation)
            if self.reads_masks or masks.KEY in info:
                self._mask(i, method, info)
        self._require_choices(self.stepped)
        return finals

    def _score_one(self, i: int, reward: float, has_ended: bool, is_cut: bool) -> bool:
        """Returns whether its game is over."""
        assert self.scores is not None and self.game_ends is not None
        tap = self._taps.each[i]
        self.scores[i], is_over = tap.take(is_cut) if tap.is_needed else (reward, has_ended)
        self.game_ends[i] = is_over
        return is_over

    def _observe(self, i: int, observation: Any) -> None:
        is_array = type(observation) is np.ndarray
        if not (is_array and (observation.shape, observation.dtype) == self._plain):
            observation = self.observation_layout.stored(observation, ())
        self.observations[i] = observation

    def _mask(self, i: int, method: masks.MaskMethod | None, info: dict[str, Any]) -> None:
        if self.masks is None:
            if self.reads_masks is None and (method or masks.KEY in info):
                raise ValueError(UNEXPECTED_MASK)
            return
        if (mask := method() if method else info.get(masks.KEY)) is None:
            raise ValueError(NO_MASK)
        is_ready = type(mask) is np.ndarray and (mask.shape, mask.dtype) == self._plain_mask
        self.masks[i] = mask if is_ready else masks.as_bools(mask, self.action_layout, ())

    def _require_choices(self, envs: slice) -> None:
        if self.masks is None:
            return
        if np.count_nonzero(stuck := masks.allow_nothing(self.masks[envs], self.action_layout)):
            self._index = envs.start + int(stuck.argmax())
            raise ValueError(f"the action mask of env {self.current} allows no action")

    def _fail(self, error: BaseException) -> None:
        error.add_note(f"while stepping env {self.current} of {self.name}")
