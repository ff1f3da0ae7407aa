"""Dicts with fixed string keys, as observations and infos are: values that need no allocation."""

import functools
from typing import Any

from pyacrl.envs.compiled.jit.toolkit import (
    cgutils,
    extending,
    handed_on,
    intrinsic,
    reject,
    types,
)


class Keyed(types.Type):  # type: ignore[misc,name-defined]
    """Every key that it may have. Which ones it does have is known when it runs."""

    def __init__(self, members: dict[str, Any]) -> None:
        self.members = dict(sorted(members.items()))
        super().__init__(f"dict{self.members}")

    def unify(self, context: Any, other: Any) -> "Keyed | None":
        if not isinstance(other, Keyed):
            return None
        members = self.members | other.members
        for key in self.members.keys() & other.members.keys():
            members[key] = context.unify_pairs(self.members[key], other.members[key])
        return None if None in members.values() else Keyed(members)

    def position(self, key: str) -> int:
        """Of its flag, which its value follows."""
        return 2 * list(self.members).index(key)


@extending.register_model(Keyed)
class _Model(extending.models.StructModel):  # type: ignore[misc,name-defined]
    def __init__(self, manager: Any, keyed: Keyed) -> None:
        parts = [part for each in keyed.members.values() for part in (types.boolean, each)]
        parts.append(types.boolean)  # so that none is empty
        super().__init__(manager, keyed, [(f"part{i}", part) for i, part in enumerate(parts)])


def _convert(
    context: Any, builder: Any, given: Keyed, wanted: Keyed, value: Any, without: str | None = None
) -> Any:
    result = context.get_constant_null(wanted)
    for key in given.members:
        if key != without:
            source, target = given.position(key), wanted.position(key)
            member = builder.extract_value(value, source + 1)
            member = context.cast(builder, member, given.members[key], wanted.members[key])
            result = builder.insert_value(result, builder.extract_value(value, source), target)
            result = builder.insert_value(result, member, target + 1)
    return result


extending.lower_cast(Keyed, Keyed)(_convert)


def _require_keyed(given: Any, key: str) -> None:
    if not isinstance(given, Keyed):
        reject(f"the key {key!r} needs a dict that is written out as {{...}}, not {given}")


@intrinsic
def empty(_: Any) -> Any:
    return Keyed({})(), lambda context, *_: context.get_constant_null(Keyed({}))


@functools.cache
def putter(key: str) -> Any:
    """Gives `{**keyed, key: value}`."""

    def put(_: Any, keyed: Any, value: Any) -> Any:
        _require_keyed(keyed, key)
        wanted = Keyed(keyed.members | {key: value})

        def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
            result = _convert(context, builder, keyed, wanted, args[0], without=key)
            result = builder.insert_value(result, cgutils.true_bit, wanted.position(key))
            result = builder.insert_value(result, args[1], wanted.position(key) + 1)
            return handed_on(context, builder, result, wanted, wanted)

        return wanted(keyed, value), generate

    return intrinsic(put)


@functools.cache
def finder(key: str) -> Any:
    """Gives `key in keyed`."""

    def find(_: Any, keyed: Any) -> Any:
        _require_keyed(keyed, key)

        def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
            if key not in keyed.members:
                return cgutils.false_bit
            return builder.extract_value(args[0], keyed.position(key))

        return types.boolean(keyed), generate

    return intrinsic(find)


@functools.cache
def getter(key: str) -> Any:
    def get(_: Any, keyed: Any) -> Any:
        _require_keyed(keyed, key)
        if key not in keyed.members:
            reject(f"the dict has no key {key!r}")
        member, position = keyed.members[key], keyed.position(key)

        def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
            with cgutils.if_unlikely(
                builder, builder.not_(builder.extract_value(args[0], position))
            ):
                context.call_conv.return_user_exc(builder, KeyError, (key,))
            value = builder.extract_value(args[0], position + 1)
            return handed_on(context, builder, value, member, member)

        return member(keyed), generate

    return intrinsic(get)
