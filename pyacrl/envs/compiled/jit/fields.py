"""One env's state, a row of 64-bit words, and how compiled code reads and writes it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pyacrl.envs.compiled.jit import lists
from pyacrl.envs.compiled.jit.kinds import Grid, Group, Kind, Listing, Number, join, kind_of_type
from pyacrl.envs.compiled.jit.library import new_array
from pyacrl.envs.compiled.jit.toolkit import (
    cgutils,
    intrinsic,
    ir,
    is_array,
    is_number,
    reject,
    types,
)

# The first words: the running line, Numba's exception, the random stream, and values for a message.
LINE, FAULT, STREAM, NOTES = range(4)
MOST_NOTES = 6
HEADER = NOTES + 2 * MOST_NOTES
MISSING, NONE, PRESENT = range(3)  # a field's first word
NOTE_TYPES = (bool, int, float)

STATE = types.CPointer(types.int64)
GENERATOR = types.CPointer(types.uint8)
_WORD = ir.IntType(64)


@dataclass(frozen=True)
class Field:
    name: str
    kind: Kind
    offset: int
    is_setting: bool  # no method changes it, so equal arrays are shared between the copies


def lay_out(kinds: dict[str, Kind], settings: set[str]) -> tuple[Field, ...]:
    fields, offset = [], HEADER
    for name, kind in sorted(kinds.items()):
        fields.append(Field(name, kind, offset, name in settings))
        offset += 1 + kind.words
    return tuple(fields)


def word(builder: Any, state: Any, offset: int) -> Any:
    return builder.gep(state, [_WORD(offset)])


def _slot(context: Any, builder: Any, state: Any, offset: int, kind: Kind) -> Any:
    return builder.bitcast(
        word(builder, state, offset), context.get_data_type(kind.type).as_pointer()
    )


def _load(context: Any, builder: Any, state: Any, offset: int, kind: Kind) -> Any:
    if not isinstance(kind, Group):
        return context.unpack_value(
            builder, kind.type, _slot(context, builder, state, offset, kind)
        )
    members = []
    for each in kind.members:
        members.append(_load(context, builder, state, offset, each))
        offset += each.words
    return context.make_tuple(builder, kind.type, members)


def _store(
    context: Any, builder: Any, state: Any, offset: int, kind: Kind, value: Any, given: Any
) -> None:
    if isinstance(kind, Group):
        for i, each in enumerate(kind.members):
            member = builder.extract_value(value, i)
            _store(context, builder, state, offset, each, member, given[i])
            offset += each.words
        return
    if isinstance(kind, Grid) and not (is_array(given) and given.dtype == kind.type.dtype):
        scalar, wide = kind.dtype.type, kind.type.copy(layout="C", readonly=False)
        value = context.compile_internal(
            builder, lambda x: new_array(x, scalar), wide(given), [value]
        )
        given = wide
    elif isinstance(kind, Listing) and given.dtype != kind.type.dtype:
        value = context.compile_internal(builder, lists.converter(kind), kind.type(given), [value])
        given = kind.type
    else:
        context.nrt.incref(builder, given, value)
    old = _load(context, builder, state, offset, kind)
    value = context.cast(builder, value, given, kind.type)
    context.pack_value(builder, kind.type, value, _slot(context, builder, state, offset, kind))
    context.nrt.decref(builder, kind.type, old)


def _require(context: Any, builder: Any, state: Any, field: Field, least: int) -> Any:
    flag = builder.load(word(builder, state, field.offset))
    with cgutils.if_unlikely(builder, builder.icmp_signed("<", flag, _WORD(least))):
        with builder.if_then(builder.icmp_signed("==", flag, _WORD(MISSING))):
            missing = f"the env has no attribute {field.name!r} yet"
            context.call_conv.return_user_exc(builder, AttributeError, (missing,))
        none = f"self.{field.name} is None, which compiled code can only test with `is None`"
        context.call_conv.return_user_exc(builder, TypeError, (none,))
    return flag


@functools.cache
def reader(field: Field) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        _require(context, builder, args[0], field, PRESENT)
        value = _load(context, builder, args[0], field.offset + 1, field.kind)
        context.nrt.incref(builder, field.kind.type, value)
        return value

    return intrinsic(lambda _, state: (field.kind.type(state), generate))


@functools.cache
def tester(field: Field, flag: int) -> Any:
    """Whether the attribute is NONE, or MISSING."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        found = _require(context, builder, args[0], field, flag)
        return builder.icmp_signed("==", found, _WORD(flag))

    return intrinsic(lambda _, state: (types.boolean(state), generate))


def writer(field: Field, outgrow: Callable[[str, Kind], None]) -> Any:
    """A value that does not fit is reported to `outgrow`, and the code is then of no use."""

    def write(_: Any, state: Any, value: Any) -> Any:
        kind = kind_of_type(value)
        if kind is None and value != types.none:
            reject(
                f"self.{field.name} is given {value}, and attributes that change must be numbers, "
                "tuples, NumPy arrays or lists of numbers"
            )
        fits = kind is not None and join(field.kind, kind) == field.kind
        if kind is not None and not fits:
            outgrow(field.name, kind)

        def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
            builder.store(_WORD(PRESENT if fits else NONE), word(builder, args[0], field.offset))
            if fits:
                _store(context, builder, args[0], field.offset + 1, field.kind, args[1], value)
            return context.get_dummy_value()

        return types.none(state, value), generate

    return intrinsic(write)


@intrinsic
def mark(_: Any, state: Any, line: Any, value: Any) -> Any:
    """Notes the running line, and passes `value` on."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        builder.store(args[1], word(builder, args[0], LINE))
        context.nrt.incref(builder, value, args[2])
        return args[2]

    return value(state, types.int64, value), generate


@intrinsic
def stream(_: Any, state: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        address = builder.load(word(builder, args[0], STREAM))
        return builder.inttoptr(address, context.get_value_type(GENERATOR))

    return GENERATOR(state), generate


@functools.cache
def noter(slot: int) -> Any:
    """Keeps a number for an exception's message: its index in NOTE_TYPES, and then itself."""

    def note(_: Any, state: Any, value: Any) -> Any:
        kind = kind_of_type(value) if is_number(value) else None
        index = "bif".find(kind.dtype.kind.replace("u", "i")) if isinstance(kind, Number) else -1

        def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
            builder.store(_WORD(index), word(builder, args[0], NOTES + 2 * slot))
            if index >= 0:
                number = context.cast(builder, args[1], value, types.float64)
                bits = builder.bitcast(number, _WORD)
                builder.store(bits, word(builder, args[0], NOTES + 2 * slot + 1))
            return context.get_dummy_value()

        return types.none(state, value), generate

    return intrinsic(note)
