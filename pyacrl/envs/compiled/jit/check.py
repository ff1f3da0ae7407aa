"""Plays an env in Python and compiled, side by side, and refuses it where the two differ."""

import ctypes
import itertools
import math
from typing import Any

import numpy as np

from pyacrl.envs import masks
from pyacrl.envs.compiled.jit import entry, faults, fields
from pyacrl.envs.compiled.jit.build import Build
from pyacrl.envs.compiled.jit.playing import LONGEST_EPISODE, Player, quietly, spare
from pyacrl.envs.compiled.jit.refusal import Line, refusal
from pyacrl.envs.compiled.jit.snapshots import detached
from pyacrl.envs.compiled.jit.states import States, Values, fits
from pyacrl.envs.compiled.jit.unit import Unit
from pyacrl.spaces import action_layout, observation_layout

_STEPS, _FIRST_SEED = 500, 1000  # other episodes than the rehearsal's
# NumPy's own exp, sin and sums round otherwise than compiled ones do.
_TOLERANCE = 1e-5


def values_of(env: Any, layout: tuple[fields.Field, ...]) -> Values:
    return {each.name: getattr(env, each.name) for each in layout if hasattr(env, each.name)}


def check(unit: Unit, build: Build, env: Any, time_limit: int) -> None:
    pair = _Pair(unit, build, spare(env))
    longest = min(time_limit or LONGEST_EPISODE, LONGEST_EPISODE)
    try:
        with quietly():
            for episode in itertools.count():
                # Every other episode goes on with the stream, as most do in training.
                pair.play(_FIRST_SEED + episode, episode % 2 == 0, longest)
                if pair.calls >= _STEPS:
                    break
    finally:
        pair.states.close()


class _Pair:
    def __init__(self, unit: Unit, build: Build, env: Any) -> None:
        self._unit, self._entries, self._env = unit, build.entries, env
        self.states, self.calls = States(build.fields, 1), 0
        self._observations, self._actions = (
            observation_layout(env.observation_space),
            action_layout(env.action_space),
        )
        self._row = np.zeros(self._observations.shape, self._observations.dtype)
        self._mask = np.zeros(self._actions.choices, np.uint8)
        self._info = np.zeros(len(build.entries.info_dtypes))
        self._call = np.zeros(entry.ENDINGS + 1, np.int64)
        self._call[entry.STATE] = self.states.addresses[0]
        self._call[entry.OBSERVATION : entry.REWARD] = [
            each.ctypes.data for each in (self._row, self._mask, self._info)
        ]
        self._changing = [each for each in build.fields if not each.is_setting]
        self._settings = values_of(env, tuple(each for each in build.fields if each.is_setting))
        self._settings = detached(self._settings)
        self._placeholders = {name: getattr(env, name, self) for name in build.placeholders}
        self._follow_python()

    def _follow_python(self) -> None:
        """So that rounding does not add up, and chaos does not magnify it."""
        values = values_of(self._env, tuple(self._changing))
        for field in self._changing:
            if (value := values.get(field.name)) is not None and not fits(field.kind, value):
                del values[field.name]  # a placeholder, or else the next comparison fails
        self.states.write(0, self._settings | detached(values))

    def play(self, episode: int, is_seeded: bool, longest: int) -> None:
        player = Player(self._env.action_space, episode)
        if is_seeded:
            self.states.streams[0].state = np.random.PCG64(episode).state
        self._method = "reset"
        goes_on, mask = self._compare(seed=episode if is_seeded else None)
        self._method = "step"
        for _ in range(longest):
            if not goes_on:
                return
            raw, action = player.act(mask)
            self._call[entry.ACTION] = raw.ctypes.data
            goes_on, mask = self._compare(action)

    def _compare(self, *arguments: Any, **keywords: Any) -> tuple[bool, Any]:
        """One call of both. Gives whether the episode goes on, and the mask."""
        self.calls += 1
        self._info[:] = math.nan
        call = ctypes.cast(self._call.ctypes.data, ctypes.POINTER(ctypes.c_int64))
        has_failed = getattr(self._entries, self._method).ctypes(None, call)
        try:
            expected, is_over = self._in_python(*arguments, **keywords)
        except Exception as error:
            if not has_failed:
                error.add_note("in Python, while the env was checked against its compiled form")
                raise
            self.states.streams[0].state = self._env.np_random.bit_generator.state
            self._follow_python()
            return False, None
        if has_failed:
            fault = faults.exception(self._unit, self.states.words[0], lambda: self._env)
            raise refusal(f"compiled, it raises {fault!r} where Python does not", self._line())
        found, is_exact = self._outcome(), True
        for name, value in expected.items():
            if not _is_close(value, found.get(name), 0):
                is_exact = False
                if not _is_close(value, found.get(name), _TOLERANCE):
                    self._refuse(name, value, found.get(name))
        if self._env.np_random.bit_generator.state != self.states.streams[0].state:
            raise refusal(
                f"after {self._method}, its random stream is not where Python's is: reset must "
                "call super().reset(seed=seed) before it draws",
                self._line(),
            )
        if not is_exact:
            self._follow_python()
        return not is_over, expected.get("the action mask")

    def _in_python(self, *arguments: Any, **keywords: Any) -> tuple[Values, bool]:
        env = self._env
        observation, *middle, info = getattr(env, self._method)(*arguments, **keywords)
        expected: Values = {"the observation": self._observations.stored(observation, ()).copy()}
        if middle:
            expected["the reward"] = float(np.asarray(middle[0]).item())
            expected["terminated and truncated"] = [bool(each) for each in middle[1:]]
        given = dict.fromkeys(self._entries.info_dtypes, math.nan) | dict(_leaves(info, ()))
        expected |= {entry.info_name(k): v for k, v in given.items() if k[0] != masks.KEY}
        is_over = any(middle[1:])
        if self._entries.has_masks and not is_over:
            mask = env.action_masks() if "action_masks" in self._unit.entries else info[masks.KEY]
            expected["the action mask"] = masks.as_bools(mask, self._actions, ())
        changing = values_of(env, tuple(self._changing))
        changing = {n: v for n, v in changing.items() if v is not self._placeholders.get(n, self)}
        return expected | {f"self.{name}": value for name, value in changing.items()}, is_over

    def _outcome(self) -> Values:
        return {
            "the observation": self._row,
            "the reward": self._call[entry.REWARD :].view(np.float64)[0],
            "terminated and truncated": self._call[entry.ENDINGS :].view(np.uint8)[:2],
            "the action mask": self._mask,
            **{
                entry.info_name(k): v
                for k, v in zip(self._entries.info_dtypes, self._info, strict=True)
            },
            **{f"self.{name}": value for name, value in self.states.read(0).items()},
        }

    def _line(self) -> Line | None:
        return self._unit.lines[int(self.states.words[0, fields.LINE])]

    def _refuse(self, what: str, expected: Any, found: Any) -> None:
        raise refusal(
            f"after {self._method}, {what} is {expected!r} in Python and {found!r} compiled. Look "
            "for a value whose dtype varies, or for state that is kept outside the env",
            self._unit.stored.get(what.removeprefix("self."), self._line()),
        )


def _leaves(info: Any, path: tuple[str, ...]) -> list[tuple[tuple[str, ...], Any]]:
    if not isinstance(info, dict):
        return [(path, info)]
    return [leaf for key, value in info.items() for leaf in _leaves(value, (*path, key))]


def _is_close(expected: Any, found: Any, tolerance: float) -> bool:
    if expected is None or found is None:
        return expected is found
    if isinstance(found, tuple | list):
        pairs = zip(expected, found, strict=False)
        return len(expected) == len(found) and all(_is_close(*pair, tolerance) for pair in pairs)
    expected, found = np.asarray(expected), np.asarray(found)
    if expected.shape != found.shape:
        return False
    if (expected == found).all():
        return True
    is_float = expected.dtype.kind == "f"
    return is_float and np.allclose(expected, found, tolerance, tolerance / 10, equal_nan=True)
