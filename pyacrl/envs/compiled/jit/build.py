"""Compiles a translated env with Numba, once a process for the same code, constants and types."""

import ast
import contextlib
import gc
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyacrl.envs.compiled.actions import action_parts
from pyacrl.envs.compiled.jit import arithmetic, dicts, elementwise, fields, kinds, library, lists
from pyacrl.envs.compiled.jit.draws import DRAWS
from pyacrl.envs.compiled.jit.entry import Entries
from pyacrl.envs.compiled.jit.fields import Field
from pyacrl.envs.compiled.jit.kinds import Kind
from pyacrl.envs.compiled.jit.refusal import CompileError, refusal
from pyacrl.envs.compiled.jit.rehearsal import Rehearsal, unsupported, widened
from pyacrl.envs.compiled.jit.sameness import digest
from pyacrl.envs.compiled.jit.toolkit import REASON, jitable
from pyacrl.envs.compiled.jit.unit import FILE, Helper, Unit
from pyacrl.spaces import observation_parts

_PLACE = re.compile(rf'{FILE}(?:", line | \()(\d+)')
_COMPLAINT = re.compile(
    r"^\W*((?:Cannot unify|Can't unify|No implementation of|Unknown attribute|Invalid use of|"
    r"Use of unsupported|"
    r"Cannot infer|Untyped global|No conversion|Cannot cast|failed to unpack).*)",
    re.MULTILINE,
)
_UNSEEN = kinds.Number(np.dtype(np.bool_), True)  # until an assignment shows more

_BY_ARGUMENT: dict[str, Callable[[Any], Any]] = {
    "constant": lambda value: value,
    "function": library.FUNCTIONS.__getitem__,
    "method": lambda name: DRAWS.get(name) or library.METHODS[name],
    "note": fields.noter,
    "put": dicts.putter,
    "get": dicts.getter,
    "find": dicts.finder,
    "bound": library.bound,
}
_BY_TYPES: dict[str, Callable[..., Any]] = {
    "binary": arithmetic.binary,
    "in_place": arithmetic.in_place,
    "comparison": arithmetic.comparison,
    "tuple": lambda _, seen: library.to_tuple(seen),
    "round": lambda _, seen: arithmetic.rounding(seen),
    "negative": lambda _, seen: arithmetic.negative(seen),
    "invert": lambda _, seen: arithmetic.invert(seen),
    "result": lambda _, seen: arithmetic.result(seen),
}
_FIXED = {
    "mark": fields.mark,
    "stream": fields.stream,
    "empty": dicts.empty,
    "position": library.position,
    "contains": library.contains,
    "within": library.within,
    "fetch": elementwise.fetch,
    "store": elementwise.store,
    "evened": library.evened,
    "numeric": library.numeric,
    "writable": arithmetic.writable,
    "append": lists.append,
}


@dataclass(frozen=True)
class Build:
    entries: Entries
    fields: tuple[Field, ...]
    written: frozenset[str]  # attributes whose arrays from __init__ are written to
    placeholders: frozenset[str]  # those whose values from __init__ are never read


# By all that the machine code depends on. The unit keeps alive what is told apart by its id.
_compiled: dict[str, tuple[tuple[Entries, tuple[Field, ...]], Unit]] = {}


def build(unit: Unit, envs: list[Any], time_limit: int) -> Build:
    """`envs` are unwrapped, and the first is the one that was translated."""
    rehearsal = Rehearsal(unit, envs[0], time_limit)
    written = rehearsal.changed | (unit.updated - rehearsal.placeholders)
    settings = unit.fields.keys() - unit.stored.keys() - written
    found = _kinds(unit, envs, rehearsal, settings)
    seen = {name: frozenset(labels) for name, labels in rehearsal.seen.items()}
    spaces = envs[0].observation_space, envs[0].action_space
    limits = "low", "high", "nvec", "start"
    key = digest(
        [
            [ast.dump(each, include_attributes=True) for each in unit.functions],
            [(name, *each, sorted(seen.get(name, ()))) for name, each in unit.helpers.items()],
            [repr(sorted(found.items())), sorted(unit.fields), sorted(settings)],
            [[getattr(x.space, name, 0) for name in limits] for x in action_parts(spaces[1])],
            repr(spaces[1]),
            [(repr(part), part.space.dtype) for part in observation_parts(spaces[0])],
        ]
    )
    if key not in _compiled:
        with _collector_paused():
            _compiled[key] = _compile(unit, seen, found, settings, spaces), unit
    return Build(*_compiled[key][0], frozenset(written), frozenset(rehearsal.placeholders))


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Numba makes so many objects that Python's garbage collector takes an eighth of its time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _kinds(
    unit: Unit, envs: list[Any], rehearsal: Rehearsal, settings: set[str]
) -> dict[str, Kind]:
    found = dict(rehearsal.kinds)
    for name in sorted(unit.fields.keys() - rehearsal.placeholders):
        for env in envs:
            if (value := getattr(env, name, None)) is None:
                continue
            if (kind := kinds.kind_of(value, takes_lists=name in settings)) is None:
                raise unsupported(unit, name, value)
            kind = kinds.readonly(kind) if name in settings else kind
            if kind != found.get(name):
                found[name] = widened(unit, name, found.get(name), kind)
    return found


def _compile(
    unit: Unit,
    seen: dict[str, frozenset[str]],
    found: dict[str, Kind],
    settings: set[str],
    spaces: tuple[Any, Any],
) -> tuple[Entries, tuple[Field, ...]]:
    """Again whenever a branch that the rehearsal missed needs an attribute to be wider."""
    listed = {name for role, name in unit.helpers.values() if role == "empty_list"}
    while True:
        unseen = {name: kinds.EMPTY_LIST if name in listed else _UNSEEN for name in unit.fields}
        layout = fields.lay_out(unseen | found, settings)
        outgrown: list[tuple[str, Kind]] = []
        meaning = _meanings(layout, seen, outgrown)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                entries = Entries(unit.define(meaning, jitable), *spaces)
        except Exception as error:  # Numba raises many kinds, and not only its own
            if not outgrown:
                raise _explained(unit, error) from None
        if not outgrown:
            return entries, layout
        found = dict(found)
        for name, kind in outgrown:
            found[name] = widened(unit, name, found.get(name), kind)


def _meanings(
    layout: tuple[Field, ...], seen: dict[str, frozenset[str]], outgrown: list[tuple[str, Kind]]
) -> Callable[[str, Helper], Any]:
    by_name = {field.name: field for field in layout}
    on_fields: dict[str, Callable[[Field], Any]] = {
        "read": fields.reader,
        "empty_list": lambda field: lists.empty(field.kind),
        "write": lambda field: fields.writer(field, lambda *need: outgrown.append(need)),
        "is_none": lambda field: fields.tester(field, fields.NONE),
        "is_missing": lambda field: fields.tester(field, fields.MISSING),
    }

    def meaning(name: str, helper: Helper) -> Any:
        role, argument = helper
        if role in on_fields:
            return on_fields[role](by_name[argument])
        if role in _BY_TYPES:
            return _BY_TYPES[role](argument, seen[name])
        return _FIXED[role] if role in _FIXED else _BY_ARGUMENT[role](argument)

    return meaning


def _explained(unit: Unit, error: Exception) -> CompileError:
    """Numba's trace names the innermost function first."""
    trace = re.sub(r"\x1b\[[\d;]*m", "", str(error))
    places = [unit.lines[int(number)] for number in _PLACE.findall(trace)]
    line = places[0] if places else None
    if ours := REASON.search(trace):
        return refusal(ours[1], line)
    complaints = [each for each in _COMPLAINT.findall(trace) if "_translated_" not in each]
    rest = [each for each in trace.splitlines() if each.strip() and "Failed in" not in each]
    complaint = [*complaints, *rest, type(error).__name__][0]
    complaint = re.sub(r"Function\(<.*?function '?([\w.]+).*?>\)", r"\1 for these types", complaint)
    if "unify" in complaint:
        advice = "give the variable, or what is returned, one dtype and shape on every path"
    else:
        advice = "write it with simpler operations, such as a loop over an array"
    complaint = re.sub(r" found for signature:|, defined at .*", "", complaint)
    return refusal(f"Numba cannot compile this line ({complaint[:200]}): {advice}", line)
