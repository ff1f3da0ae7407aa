"""Plays the translated methods in Python, to learn the types of attributes and of operators."""

import collections
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from pyacrl.envs import masks
from pyacrl.envs.compiled.jit import arithmetic, kinds
from pyacrl.envs.compiled.jit.kinds import Kind
from pyacrl.envs.compiled.jit.playing import LONGEST_EPISODE, Player, quietly, spare
from pyacrl.envs.compiled.jit.refusal import CompileError, refusal
from pyacrl.envs.compiled.jit.sameness import is_same
from pyacrl.envs.compiled.jit.unit import Helper, Unit

_STEPS, _MOST_EPISODES = 1500, 100

_MEANINGS: dict[str, Callable[..., Any]] = {  # each takes the helper's argument first
    "function": lambda function, *args, **keywords: function(*args, **keywords),
    "method": lambda name, owner, *args, **keywords: getattr(owner, name)(*args, **keywords),
    "stream": lambda _, env: env.np_random,
    "empty": lambda _: {},
    "empty_list": lambda _: [],
    "append": lambda _, values, item: values.append(item),
    "put": lambda key, keyed, value: {**keyed, key: value},
    "get": lambda key, keyed: keyed[key],
    "find": lambda key, keyed: key in keyed,
    "position": lambda _, keys, key: keys.index(key),
    "contains": lambda _, group, member: member in group,
    "within": lambda _, value, low, high: bool(np.all((low <= value) & (value <= high))),
    "binary": lambda name, a, b: arithmetic.ARITHMETIC[name][0](a, b),
    "in_place": lambda name, a, b: _IN_PLACE[name](a, b),
    "comparison": lambda name, a, b: arithmetic.COMPARISONS[name](a, b),
    "fetch": lambda _, owner, index: owner[index],
    "store": lambda _, owner, index, value: operator.setitem(owner, index, value),
    "tuple": lambda _, values: tuple(values),
    "round": lambda _, number, digits: round(number, digits),
    "negative": lambda _, value: -value,
    "invert": lambda _, value: ~value,
    **dict.fromkeys(
        ("mark", "note", "bound", "evened", "numeric", "writable", "result"), lambda *args: args[-1]
    ),
}
_READS: dict[str, Callable[[Any, str], Any]] = {
    "read": getattr,
    "is_none": lambda env, name: getattr(env, name) is None,
    "is_missing": lambda env, name: not hasattr(env, name),
}
_IN_PLACE: dict[str, Callable[..., Any]] = {
    name: getattr(operator, f"i{function.__name__.rstrip('_')}")
    for name, (function, _) in arithmetic.ARITHMETIC.items()
}
_TYPED_ROLES = (
    "binary",
    "in_place",
    "comparison",
    "negative",
    "invert",
    "result",
    "round",
    "tuple",
)


def widened(unit: Unit, name: str, known: Kind | None, kind: Kind) -> Kind:
    joined = kind if known is None else kinds.join(known, kind)
    if joined is None or (getattr(joined, "is_also_tuple", False) and unit.whole_reads[name]):
        raise refusal(
            f"self.{name} holds {known} and also {kind}: keep it to one of them",
            unit.stored.get(name, unit.fields[name]),
        )
    return joined


class Rehearsal:
    def __init__(self, unit: Unit, env: Any, time_limit: int) -> None:
        self._unit, self._env = unit, spare(env)
        self.seen: dict[str, set[str]] = collections.defaultdict(set)  # by a helper's name
        self.kinds: dict[str, Kind] = {}  # of what is assigned
        self._read_first: set[str] = set()
        self._gives_masks = "action_masks" in unit.entries
        self._methods = unit.define(self._meaning, lambda function: function)
        first = {name: getattr(env, name, None) for name in unit.fields}
        for name in first.keys() - vars(env).keys():  # a class's own array must not be written to
            if kinds.arrays_in(first[name]) or isinstance(first[name], list):
                setattr(self._env, name, _copied(first[name]))
        held = {name: getattr(self._env, name, None) for name in unit.fields}
        self._tables = {
            name: kinds.arrays_in(held[name])
            for name in held.keys() - unit.stored.keys() - unit.updated
        }
        self._views: dict[str, set[str]] = collections.defaultdict(set)
        self._play(min(time_limit or LONGEST_EPISODE, LONGEST_EPISODE))
        self.changed = {name for name in held if not is_same(first[name], held[name])}
        # Their values from __init__ are replaced unread, so those need not be of the same kind.
        self.placeholders = self.kinds.keys() - self._read_first - self.changed
        for name, tables in self._views.items():
            if tables - self.changed:
                self.kinds[name] = kinds.readonly(self.kinds[name])

    def _play(self, longest: int) -> None:
        self._steps = 0
        for episode in range(_MOST_EPISODES):
            self._env.np_random = np.random.default_rng(episode)
            try:
                with quietly():
                    self._episode(Player(self._env.action_space, episode), longest)
            except CompileError:
                raise
            except Exception:  # the check will see whether compiled code fails where Python does
                pass
            if self._steps >= _STEPS:
                return

    def _episode(self, player: Player, longest: int) -> None:
        env, methods = self._env, self._methods
        _, info = methods["reset"](env)
        for _ in range(longest):
            self._steps += 1
            self._note_lists()
            mask = self._mask() if self._gives_masks else info.get(masks.KEY)
            *_, terminated, truncated, info = methods["step"](env, player.act(mask)[1])
            if terminated or truncated:
                break
        self._note_lists()

    def _note_lists(self) -> None:
        """What they hold changes with no assignment."""
        unit, owners = self._unit, dict[int, str]()
        for name in unit.fields:
            if type(value := getattr(self._env, name, None)) is not list:
                continue
            other, changing = owners.setdefault(id(value), name), {*unit.updated, *unit.stored}
            if other != name and changing & {name, other}:
                raise refusal(
                    f"self.{name} and self.{other} are one list: give each its own, with list()",
                    unit.stored.get(name) or unit.stored.get(other) or unit.fields[name],
                )
            if name in self.kinds or (name in changing and kinds.kind_of(value)):
                if name not in self.kinds:
                    self._read_first.add(name)
                self._write(name, value)

    def _mask(self) -> Any:
        before = self._env.np_random.bit_generator.state
        mask = self._methods["action_masks"](self._env)
        if self._env.np_random.bit_generator.state != before:
            raise refusal(
                "action_masks draws random numbers, so the episodes would depend on how often it "
                "is called: draw in reset and step, and keep the mask in an attribute"
            )
        return mask

    def _meaning(self, name: str, helper: Helper) -> Any:
        role, argument = helper
        if role == "constant":
            return argument
        if role == "write":
            return lambda _, value: self._write(argument, value)
        if role in _READS:
            return lambda _: self._read(role, argument)
        meaning, seen = _MEANINGS[role], self.seen[name]
        if role not in _TYPED_ROLES:
            return lambda *args, **keywords: meaning(argument, *args, **keywords)

        def observe(*operands: Any) -> Any:
            result = meaning(argument, *operands)
            is_compared = role == "comparison"
            label = arithmetic.common_label(*operands) if is_compared else arithmetic.label(result)
            if label or role == "tuple":
                seen.add(label or str(len(result)))
            return result

        return observe

    def _read(self, role: str, name: str) -> Any:
        if name not in self.kinds:
            self._read_first.add(name)
        return _READS[role](self._env, name)

    def _write(self, name: str, value: Any) -> None:
        setattr(self._env, name, value)
        if value is None:
            return
        if (kind := kinds.kind_of(value)) is None:
            raise unsupported(self._unit, name, value)
        if kind != self.kinds.get(name):
            self.kinds[name] = widened(self._unit, name, self.kinds.get(name), kind)
        for array in kinds.arrays_in(value):
            for table, arrays in self._tables.items():
                if any(np.may_share_memory(array, each) for each in arrays):
                    self._views[name].add(table)


def unsupported(unit: Unit, name: str, value: Any) -> CompileError:
    ways: dict[type, str] = {
        list: "a list may hold numbers, or equally long tuples of them",
        collections.deque: "use a list, with pop(0)",
        str: "use an int or an IntEnum",
        dict: "use an attribute for each key",
        set: "use an array of flags",
    }
    advice = ways.get(type(value), "use numbers, tuples and NumPy arrays")
    return refusal(
        f"self.{name} changes as the env runs, and holds a {type(value).__name__}: {advice}",
        unit.stored.get(name, unit.fields[name]),
    )


def _copied(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return type(value)(map(_copied, value))
    return value.copy() if isinstance(value, np.ndarray) else value
