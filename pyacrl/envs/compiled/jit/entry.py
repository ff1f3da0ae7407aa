"""The two C functions of the driver's interface, around an env's compiled methods."""

import functools
from typing import Any

import numpy as np
from gymnasium import spaces

from pyacrl.envs import masks
from pyacrl.envs.compiled.actions import action_parts
from pyacrl.envs.compiled.jit import dicts, fields
from pyacrl.envs.compiled.jit.acting import actor
from pyacrl.envs.compiled.jit.library import numeric, only, to_float
from pyacrl.envs.compiled.jit.linking import Separate
from pyacrl.envs.compiled.jit.toolkit import (
    Function,
    caster,
    dtype_of,
    generic,
    intrinsic,
    ir,
    is_array,
    is_number,
    is_sequence,
    jitable,
    numba,
    reject,
    types,
    unchanged,
)
from pyacrl.spaces import Layout, Part, action_layout, observation_layout, observation_parts

Path = tuple[str, ...]  # of keys, in an info

# The words of a PyacrlEnvCall. The last holds both endings, a byte each.
STATE, ACTION, OBSERVATION, MASK, INFO, REWARD, ENDINGS = range(7)
_CALL = types.CPointer(types.int64)
_NO_MASK = "the env gave an action mask before, and has none in this info"


@functools.cache
def _pointer(word: int, scalar: Any, is_inline: bool = False) -> Any:
    """To the array whose address is that word of the call, or to the word itself."""
    pointer = types.CPointer(numba.from_dtype(np.dtype(scalar)))

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        at, wanted = fields.word(builder, args[0], word), context.get_value_type(pointer)
        return (
            builder.bitcast(at, wanted) if is_inline else builder.inttoptr(builder.load(at), wanted)
        )

    return intrinsic(lambda _, call: (pointer(call), generate))


@generic
def _write(out: Any, begin: Any, end: Any, value: Any) -> Function:
    """Gives where the value ends, and writes nothing from `end` on."""

    def number(out: Any, begin: Any, end: Any, value: Any) -> Any:
        if begin < end:
            out[begin] = value
        return begin + 1

    def array(out: Any, begin: Any, end: Any, value: Any) -> Any:
        if begin + value.size <= end:
            for i, each in enumerate(value.flat):
                out[begin + i] = each
        return begin + value.size

    def members(out: Any, begin: Any, end: Any, value: Any) -> Any:
        for each in value:
            begin = _write(out, begin, end, each)
        return begin

    if is_number(value) or is_array(value):
        return number if is_number(value) else array
    if not is_sequence(value):
        reject(f"an observation or a mask must be numbers, not {value}")
    if not isinstance(value, types.Tuple):
        return members
    if not len(value):
        return lambda out, begin, end, value: begin
    return lambda out, begin, end, value: _write(
        out, _write(out, begin, end, value[0]), end, value[1:]
    )


@generic
def _flags(mask: Any) -> Function:
    """Ready to be stored in bytes."""
    if isinstance(mask, types.BaseTuple) and len(mask) and not is_number(mask[0]):
        if len(mask) == 1:
            return lambda mask: (_flags(mask[0]),)
        return lambda mask: (_flags(mask[0]),) + _flags(mask[1:])  # noqa: RUF005
    if getattr(mask, "dtype", None) == types.boolean:
        return lambda mask: mask
    return lambda mask: numeric(mask) != 0


def _selector(step: str | int) -> Any:
    return dicts.getter(step) if isinstance(step, str) else jitable(lambda value: value[step])


def _then(first: Any, second: Any) -> Any:
    return jitable(lambda value: second(first(value)))


def _part_writer(part: Part, is_index: bool) -> Any:
    begin, end, scalar = part.begin, 1 if is_index else part.end, part.space.dtype.type
    misshapen = f"{part.name} does not have the shape {part.shape}"
    outside = f"{part.name} is outside {part.space}"
    starts, sizes = (
        np.array([[r.start, len(r)] for r in part.ranges], np.int64).reshape(-1, 2).T.copy()
    )

    def plain(out: Any, value: Any) -> None:
        if _write(out, begin, end, value) != end:
            raise ValueError(misshapen)

    def narrowed(out: Any, value: Any) -> None:  # it may be stored wider than its space
        plain_jit(out, conform(numeric(value)))

    def conformed(value: Any) -> Function:
        cast = caster(value, np.dtype(scalar))
        return lambda value: cast(value)

    def one_hot(out: Any, value: Any) -> None:
        for i in range(begin, end):
            out[i] = 0
        indices, column = numeric(value), begin
        if _count(indices) != len(sizes):
            raise ValueError(misshapen)
        for i in range(len(sizes)):
            index = np.int64(_element(indices, i)) - starts[i]
            if not 0 <= index < sizes[i]:
                raise ValueError(outside)
            out[column + index] = 1
            column += sizes[i]

    plain_jit, conform = jitable(plain), generic(conformed)
    if part.ranges and not is_index:
        return jitable(one_hot)
    return jitable(narrowed) if part.path and np.dtype(scalar).kind != "f" else plain_jit


@generic
def _count(values: Any) -> Function:
    return (lambda values: 1) if is_number(values) else lambda values: values.size


@generic
def _element(values: Any, i: Any) -> Function:
    return (lambda values, i: values) if is_number(values) else lambda values, i: values.flat[i]


def _chained(earlier: Any, find: Any, write: Any) -> Any:
    def both(out: Any, value: Any) -> None:
        earlier(out, value)
        write(out, find(value))

    return jitable(both)


_nothing = jitable(lambda out, value: None)


def _observer(space: Any) -> Any:
    writer = _nothing
    for part in observation_parts(space):
        write = _part_writer(part, isinstance(space, spaces.Discrete))
        if not part.path:
            return write
        writer = _chained(writer, functools.reduce(_then, map(_selector, part.path)), write)
    return writer


def info_name(path: Path) -> str:
    return "info" + "".join(f"[{key!r}]" for key in path)


def _info_writer(position: int, path: Path) -> Any:
    """An absent number stays the NaN that it arrives as."""
    key, has, get = path[0], dicts.finder(path[0]), dicts.getter(path[0])

    def number(out: Any, value: Any) -> None:
        out[position] = to_float(value)

    write = _info_writer(position, path[1:]) if path[1:] else jitable(number)

    def put(out: Any, info: Any) -> None:
        if has(info):
            write(out, get(info))

    return generic(lambda out, info: put if key in info.members else lambda out, info: None)


def _mask_writer(path: Any, begin: int, end: int) -> Any:
    """For the choices from `begin` to `end`. Where the mask has nothing at `path`, none."""
    misshapen = f"the action mask must have shape ({end - begin},), a flag for each choice"

    def whole(out: Any, mask: Any) -> None:
        if _write(out, begin, end, _flags(mask)) != end:
            raise ValueError(misshapen)

    if not path:
        return generic(lambda out, mask: _skip if mask == types.none else whole)
    key, get, write = path[0], _selector(path[0]), _mask_writer(path[1:], begin, end)
    has = dicts.finder(key) if isinstance(key, str) else jitable(lambda mask: True)

    def inner(out: Any, mask: Any) -> None:
        if has(mask):
            write(out, get(mask))

    def choose(out: Any, mask: Any) -> Function:
        is_absent = mask == types.none or key not in getattr(mask, "members", [key])
        return _skip if is_absent else inner

    return generic(choose)


def _skip(out: Any, mask: Any) -> None:
    pass


def _any_mask_writer(layout: Layout) -> Any:
    """A flat mask, or one in the nesting of a Dict or a Tuple."""
    flat, by_parts, choices = _mask_writer((), 0, layout.choices), _nothing, layout.choices
    for part in layout.parts:
        if part.begin < min(part.end, len(layout.components)):
            span = layout.spans[part.begin][0], layout.spans[part.end - 1][1]
            by_parts = _chained(by_parts, unchanged, _mask_writer(part.path, *span))

    def nested(out: Any, mask: Any) -> None:
        for i in range(choices):
            out[i] = 1
        by_parts(out, mask)

    def choose(out: Any, mask: Any) -> Function:
        if mask == types.none:
            reject("an observation or a mask must be numbers, not None")
        has_members = isinstance(mask, types.BaseTuple) and not all(map(is_number, mask))
        is_nested = layout.parts and (has_members or isinstance(mask, dicts.Keyed))
        return nested if is_nested else lambda out, mask: flat(out, mask)

    return generic(choose)


def _masker(method: Any, layout: Layout) -> Any:
    row, write, choices = _pointer(MASK, np.uint8), _any_mask_writer(layout), layout.choices
    has, get = dicts.finder(masks.KEY), dicts.getter(masks.KEY)
    put = jitable(lambda call, mask: write(row(call), mask))

    @jitable
    def lacking(call: Any, state: Any, info: Any, is_over: Any) -> None:
        if not is_over:
            raise ValueError(_NO_MASK)
        for i in range(choices):
            row(call)[i] = 1

    def by_method(call: Any, state: Any, info: Any, is_over: Any) -> None:
        if is_over:  # where Python is not asked either, and may have no answer
            lacking(call, state, info, is_over)
        else:
            put(call, method(state))

    def by_info(call: Any, state: Any, info: Any, is_over: Any) -> None:
        if has(info):
            put(call, get(info))
        else:
            lacking(call, state, info, is_over)

    def choose(call: Any, state: Any, info: Any, is_over: Any) -> Function:
        if method is not None:
            return by_method
        if masks.KEY in info.members:
            return by_info
        return lambda call, state, info, is_over: lacking(call, state, info, is_over)

    return generic(choose)


def _c_function(body: Separate) -> Any:
    """Returns 1 where `body` raises, and leaves Numba's record of the exception in the state."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        status, _ = body.attempt(context, builder, args)
        with builder.if_then(status.is_error, likely=False):
            state = builder.inttoptr(builder.load(args[0]), args[0].type)
            record = builder.ptrtoint(status.excinfoptr, ir.IntType(64))
            record = builder.select(status.is_user_exc, record, record.type(0))
            builder.store(record, fields.word(builder, state, fields.FAULT))
        return builder.zext(status.is_error, ir.IntType(32))

    attempt = intrinsic(lambda _, call: (types.int32(call), generate))
    return numba.cfunc(types.int32(types.voidptr, _CALL))(lambda _, call: attempt(call))


class Entries:
    """`reset` and `step` as C functions, and what they give."""

    def __init__(self, methods: dict[str, Any], observation_space: Any, action_space: Any) -> None:
        self.info_dtypes: dict[Path, np.dtype[Any]] = {}
        self.has_masks = "action_masks" in methods
        layout, parts = action_layout(action_space), {x.path: x for x in action_parts(action_space)}
        act, action = actor(action_space, _pointer(ACTION, layout.dtype), parts)
        self._methods = {
            name: Separate(method, fields.STATE, *[action] * (name == "step"))
            for name, method in methods.items()
        }
        self._read_info("reset", 2)
        self._read_info("step", 5)
        calls = {name: each.call for name, each in self._methods.items()}
        reset, step = calls["reset"], calls["step"]
        self.info_dtypes = dict(sorted(self.info_dtypes.items()))
        self.has_masks &= layout.choices > 0

        observe, describe = _observer(observation_space), _nothing
        for position, key in enumerate(self.info_dtypes):
            describe = _chained(describe, unchanged, _info_writer(position, key))
        mask = _masker(calls.get("action_masks"), layout) if self.has_masks else _no_mask
        state_of, infos = _pointer(STATE, np.int64), _pointer(INFO, np.float64)
        row = _pointer(OBSERVATION, _storable(observation_layout(observation_space).dtype))
        rewards, endings = _pointer(REWARD, np.float64, True), _pointer(ENDINGS, np.uint8, True)

        def on_reset(call: Any) -> None:
            observation, info = reset(state_of(call))
            observe(row(call), observation)
            describe(infos(call), info)
            mask(call, state_of(call), info, False)

        def on_step(call: Any) -> None:
            observation, reward, terminated, truncated, info = step(state_of(call), act(call))
            rewards(call)[0] = to_float(reward)
            ends, is_cut = bool(only(terminated)), bool(only(truncated))
            endings(call)[0], endings(call)[1] = ends, is_cut
            observe(row(call), observation)
            describe(infos(call), info)
            mask(call, state_of(call), info, ends or is_cut)

        self._bodies = Separate(on_reset, _CALL), Separate(on_step, _CALL)
        self.reset, self.step = map(_c_function, self._bodies)

    def _read_info(self, name: str, count: int) -> None:
        returned = self._methods[name].signature.return_type
        if not (isinstance(returned, types.BaseTuple) and len(returned) == count):
            reject(f"{name} must return a tuple of {count} on every path")
        if not isinstance(info := returned[-1], dicts.Keyed):
            reject(f"{name} must return a dict as its info")
        self._note_numbers(name, (), info)

    def _note_numbers(self, method: str, path: Path, member: Any) -> None:
        if path == (masks.KEY,):
            self.has_masks = True
        elif isinstance(member, dicts.Keyed):
            for key, each in member.members.items():
                self._note_numbers(method, (*path, key), each)
        elif is_number(member):
            dtype = dtype_of(types.unliteral(member))
            self.info_dtypes[path] = np.result_type(dtype, self.info_dtypes.get(path, dtype))
        else:
            reject(
                f"{method} gives an {info_name(path)} that is not a number: give each number a "
                "key of its own"
            )


_no_mask = jitable(lambda call, state, info, is_over: None)


def _storable(dtype: np.dtype[Any]) -> Any:
    if dtype == np.float16:
        reject("observations of float16 do not compile: use float32")
    return dtype
