"""A batch of an ordinary Gymnasium env, compiled."""

import copy
import functools
import itertools
import json
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pyacrl.envs.compiled.jit import copies, faults, snapshots
from pyacrl.envs.compiled.jit.build import Build, build
from pyacrl.envs.compiled.jit.check import check, values_of
from pyacrl.envs.compiled.jit.playing import spare
from pyacrl.envs.compiled.jit.refusal import placing_refusals, refusal
from pyacrl.envs.compiled.jit.sameness import digest, is_same
from pyacrl.envs.compiled.jit.states import Array, States, Values, fits
from pyacrl.envs.compiled.jit.translation import translate
from pyacrl.envs.compiled.jit.unit import Unit
from pyacrl.envs.compiled.program import Program, State
from pyacrl.envs.hosted.local import name_of
from pyacrl.envs.players.game import Game


class Compiled(NamedTuple):
    unit: Unit
    build: Build
    model: Any  # the env that was translated


class JitProgram(Program):
    """Each env has a Python instance too, which is given its state to draw it or to be asked."""

    constants_address = 0  # they are in the code, or in each env's state

    def __init__(self, make: copies.Make, count: int, compiled: Compiled | None = None) -> None:
        self._make, self.count = make, count
        self._envs, self.max_episode_steps = copies.make_copies(make, count)
        if isinstance(self._envs[0], Game):
            raise TypeError(
                "an env with several players cannot be compiled: "
                "use vectorization_mode='async' to step it on every core"
            )
        with placing_refusals(type(self._envs[0])):
            self._set_up(compiled)

    def _set_up(self, compiled: Compiled | None) -> None:
        self._compiled = compiled = compiled or _compile(self._envs, self.max_episode_steps)
        copies.require_alike(compiled.unit, compiled.model, self._envs)
        copies.require_apart(compiled.unit, self._envs, compiled.build.written)
        first, entries = self._envs[0], compiled.build.entries
        self.name, self.metadata = name_of(first), dict(first.metadata)
        self.observation_space, self.action_space = first.observation_space, first.action_space
        self.render_mode, self.has_masks = first.render_mode, entries.has_masks
        self.info_paths, self.info_dtypes = (
            (*entries.info_dtypes,),
            (*entries.info_dtypes.values(),),
        )
        self.reset_address, self.step_address = entries.reset.address, entries.step.address
        self._fields = {field.name: field for field in compiled.build.fields}
        self._edits: dict[str, Sequence[Any]] = {}
        self._states = States(compiled.build.fields, self.count)
        self.state_addresses = self._states.addresses
        weakref.finalize(self, self._states.close).atexit = False  # threads may still be stepping
        for name in self._fields:
            self._share(name)
        for index, env in enumerate(self._envs):
            self._states.streams[index].state = env.np_random.bit_generator.state
            self._write(index, snapshots.detached(self._first_values(env)))

    def _first_values(self, env: Any) -> Values:
        values = Values()
        for name, value in values_of(env, self._states.fields).items():
            field = self._fields[name]
            if value is None or fits(field.kind, value):
                values |= {} if field.is_setting else {name: value}
            elif name not in self._compiled.build.placeholders:
                raise refusal(
                    f"self.{name} is {field.kind} in one copy, and {value!r} in another",
                    self._compiled.unit.fields[name],
                )
        return values

    def _share(self, name: str) -> None:
        """Equal tables become one, which nobody can write to through the envs."""
        first = getattr(self._envs[0], name, None)
        if not (self._fields[name].is_setting and isinstance(first, np.ndarray)):
            return
        shared = _readonly(first)
        for env in self._envs:
            if isinstance(table := getattr(env, name, None), np.ndarray):
                setattr(env, name, shared if is_same(table, first) else _readonly(table))

    def _changing(self, index: int) -> Values:
        """With arrays that are the env's own memory."""
        values = self._states.read(index).items()
        return {name: value for name, value in values if not self._fields[name].is_setting}

    def _settings(self, index: int) -> Values:
        return values_of(self._envs[index], tuple(f for f in self._states.fields if f.is_setting))

    def _write(self, index: int, changing: Values) -> None:
        self._states.write(index, self._settings(index) | changing)

    def _instance(self, index: int) -> Any:
        env = self._envs[index]
        vars(env).update(snapshots.detached(self._changing(index)))
        env.np_random = np.random.Generator(copy.deepcopy(self._states.streams[index]))
        return env

    def seed(self, index: int, seed: int) -> None:
        self._states.streams[index].state = np.random.PCG64(seed).state

    def error(self, index: int, code: int) -> Exception:
        instance = functools.partial(self._instance, index)
        return faults.exception(self._compiled.unit, self._states.words[index], instance)

    def get_state(self) -> State:
        described, memories = zip(
            *(snapshots.packed(self._changing(i)) for i in range(self.count)), strict=True
        )
        streams = [each.state for each in self._states.streams]
        text = json.dumps([described, [*map(len, memories)], streams])
        return {
            "values": np.frombuffer(text.encode(), np.uint8).copy(),
            "arrays": np.concatenate(memories),
        }

    def set_state(self, state: Mapping[str, Array]) -> None:
        try:
            described, sizes, streams = json.loads(state["values"].tobytes())
            memories = np.split(state["arrays"], np.cumsum(sizes)[:-1])
            pairs = zip(described, memories, strict=True)
            envs = [snapshots.unpacked(each, memory.copy()) for each, memory in pairs]
            envs = [self._restored(each) for each in envs]
            for each, _ in zip(streams, envs, strict=True):
                np.random.PCG64(0).state = each
            if len(envs) != self.count:
                raise ValueError(f"it holds {len(envs)} envs")
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(
                f"that is not a state of {self.count} of {self.name}: {error!r}"
            ) from None
        for index, values in enumerate(envs):
            self._write(index, values)
            self._states.streams[index].state = streams[index]

    def _restored(self, values: Values) -> Values:
        for name, value in values.items():
            field = self._fields[name]
            if field.is_setting or not (value is None or fits(field.kind, value)):
                raise ValueError(f"{name} must be {field.kind}")
        return values

    def task(self) -> dict[str, Any]:
        layout = [f"{each.name}: {each.kind}" for each in self._states.fields]
        settings = [[*self._settings(i).values()] for i in range(self.count)]
        tables: dict[int, str] = {}
        distinct = dict.fromkeys(digest(each, tables) for each in settings)
        return {"attributes": layout, "settings": digest([*distinct])}

    def sibling(self, count: int) -> "JitProgram":
        return _edited(self._make, count, self._edits, self._compiled)

    def __reduce__(self) -> tuple[Any, ...]:
        return _edited, (self._make, self.count, self._edits)

    def require_current(self) -> None:
        self._compiled.unit.constants.require_unchanged()

    def render(self, index: int) -> Any:
        return self._instance(index).render()

    def get_attr(self, name: str) -> list[Any]:
        found = [getattr(self._instance(index), name) for index in range(self.count)]
        is_method = getattr(found[0], "__self__", None) is self._envs[0]
        return [self._asker(i, name) for i in range(self.count)] if is_method else found

    def _asker(self, index: int, method: str) -> Callable[..., Any]:
        def ask(*arguments: Any, **keywords: Any) -> Any:
            before = self._instance(index)
            after = spare(before)
            answer = getattr(after, method)(*arguments, **keywords)
            if changed := self._differences(before, after):
                raise ValueError(
                    f"{method} changes self.{changed[0]}, which would not reach the compiled env: "
                    "use set_attr"
                )
            return answer

        return ask

    def _differences(self, a: Any, b: Any) -> list[str]:
        """In what compiled code uses."""
        used = *self._fields, *self._compiled.unit.frozen
        names = [n for n in used if not is_same(getattr(a, n, self), getattr(b, n, self))]
        has_drawn = a.np_random.bit_generator.state != b.np_random.bit_generator.state
        return names + ["np_random"] * has_drawn

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        field, frozen = self._fields.get(name), self._compiled.unit.frozen
        is_computed = hasattr(getattr(type(self._envs[0]), name, None), "__get__")
        if (
            is_computed
            or name in ("_np_random", "observation_space", "action_space")
            or name in frozen
        ):
            raise AttributeError(
                f"{name} is fixed in the compiled {self.name}: only attributes that are numbers, "
                "tuples or arrays can be set"
            )
        if field is None and not hasattr(self._envs[0], name):
            raise AttributeError(f"{self.name} has no attribute {name!r}")
        for value in values:
            if field is not None and value is not None and not fits(field.kind, value):
                raise ValueError(
                    f"{name} was compiled as {field.kind}, and cannot hold {value!r}: give it a "
                    "value of that type in __init__, such as 1.0 for 1"
                )
        self._edits[name] = values = copy.deepcopy([*values])
        changing = [self._changing(index) for index in range(self.count)]
        for env, own, value in zip(self._envs, changing, values, strict=True):
            setattr(env, name, value)
            own |= {name: value} if field is not None and not field.is_setting else {}
        if field is not None:
            self._share(name)
            for index, own in enumerate(changing):
                self._write(index, snapshots.detached(own))

    def close(self) -> None:
        for env in self._envs:
            env.close()


def _edited(
    make: copies.Make, count: int, edits: dict[str, Sequence[Any]], compiled: Compiled | None = None
) -> JitProgram:
    program = JitProgram(make, count, compiled)
    for name, values in edits.items():
        program.set_attr(name, [*itertools.islice(itertools.cycle(values), count)])
    return program


def _compile(envs: list[Any], time_limit: int) -> Compiled:
    unit = translate(envs[0])
    built = build(unit, envs, time_limit)
    copies.require_apart(unit, envs, built.written)  # before Python writes to any
    check(unit, built, envs[0], time_limit)
    return Compiled(unit, built, envs[0])


def _readonly(array: Array) -> Array:
    view = np.require(array, requirements=["C", "A"]).view()
    view.flags.writeable = False
    return view
