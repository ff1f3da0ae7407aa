"""What the names of one function mean while it is translated."""

import ast
import builtins
import contextlib
import enum
import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, NoReturn

import gymnasium
import numpy as np

from pyacrl.envs.compiled.jit import syntax
from pyacrl.envs.compiled.jit.kinds import kind_of
from pyacrl.envs.compiled.jit.refusal import Line, refusal
from pyacrl.envs.compiled.jit.syntax import Known
from pyacrl.envs.compiled.jit.unit import ENV, SEED, STATE, Helper, Unit

ABSENT = object()
_OWN_STREAM = "draw from self.np_random, which super().reset(seed=seed) seeds"
_LIBRARIES = ("numpy", "scipy", "torch", "jax", "pandas", "random", "copy", "logging", "pygame")
_STREAMS = (np.random.Generator, np.random.RandomState)


def namespace_of(function: FunctionType) -> dict[str, Any]:
    namespace = vars(builtins) | function.__globals__
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is empty
            namespace[name] = cell.cell_contents
    return namespace


def outer_value(function: FunctionType, name: str) -> Any:
    """What a name that the function does not bind means now."""
    if name in function.__code__.co_freevars:
        return namespace_of(function).get(name, ABSENT)
    return function.__globals__.get(name, ABSENT)


def is_library(function: Any, *others: str) -> bool:
    """Whether it is from a package whose Python code is no use to translate."""
    return str(getattr(function, "__module__", "")).partition(".")[0] in (*_LIBRARIES, *others)


def is_data(value: Any) -> bool:
    return kind_of(value, takes_lists=True) is not None


def _is_text(value: Any) -> bool:
    """A map in letters, or a list of names."""
    is_nested = type(value) in (tuple, list) and 0 < len(value) <= 256
    return type(value) is str or (is_nested and all(map(_is_text, value)))


class Scope:
    """`enter` translates a function that this one calls, and gives the call."""

    def __init__(
        self,
        unit: Unit,
        env: Any,
        enter: Callable[..., ast.expr],
        file: str,
        namespace: dict[str, Any],
        variables: set[str],
    ) -> None:
        self.unit, self.env, self.enter, self.file = unit, env, enter, file
        self.namespace, self.variables = namespace, variables
        self.aliases: dict[str, str] = {}  # variables that were given an attribute as it is
        self.line, self.mark = Line(file, 0), 0  # the statement in hand, and its index in the unit

    def refuse(self, reason: str) -> NoReturn:
        raise refusal(reason, self.line)

    def helper(self, role: str, argument: Any = None) -> str:
        name = f"_{role}_{len(self.unit.helpers)}"
        self.unit.helpers[name] = Helper(role, argument)
        return name

    def use(self, role: str, argument: Any, *operands: ast.expr) -> ast.Call:
        return syntax.call(self.helper(role, argument), *map(self.value, operands))

    def on_state(self, role: str, argument: Any, *operands: ast.expr) -> ast.Call:
        return self.use(role, argument, syntax.load(STATE), *operands)

    def name(self, name: str) -> ast.expr:
        if name in self.variables:
            return syntax.load(name)
        if name not in self.namespace:
            self.refuse(f"the name {name} is not defined")
        return Known(self.namespace[name])

    def value(self, node: ast.expr) -> ast.expr:
        """As an expression that runs."""
        if not isinstance(node, Known):
            return node
        value = self._plain(node.value)
        if value is None or type(value) in (bool, int, float, str):
            return ast.Constant(value)
        return syntax.load(self.helper("constant", value))

    def _plain(self, value: Any) -> Any:
        if isinstance(value, enum.IntEnum):
            return int(value)
        if isinstance(value, tuple | list) and (is_data(value) or _is_text(value)):
            return tuple(map(self._plain, value))
        if is_data(value) and isinstance(value, np.ndarray):
            frozen = np.array(value, order="C")
            frozen.flags.writeable = False
            return frozen
        if is_data(value) or value is None or value is Ellipsis or type(value) is str:
            return value
        is_scalar_type = isinstance(value, type) and issubclass(value, np.generic)
        if (
            is_scalar_type
            or isinstance(value, np.dtype)
            or any(value is t for t in (bool, int, float))
        ):
            return np.dtype(value).type
        if value is SEED or isinstance(value, _STREAMS):
            self.refuse(f"the env must not seed or keep a random stream of its own: {_OWN_STREAM}")
        what = "self" if value is ENV else f"a value of type {type(value).__name__}"
        self.refuse(
            f"{what} cannot be used in this way: keep data in numbers, short tuples and arrays"
        )

    def attribute(self, owner: Any, name: str) -> ast.expr:
        """Of something known."""
        if owner is ENV:
            return self._own_attribute(name)
        if isinstance(owner, _STREAMS):
            self.refuse(f"this random stream is not the env's: {_OWN_STREAM}")
        found = inspect.getattr_static(type(owner), name, None)
        if isinstance(found, property) and not is_library(found.fget, "gymnasium"):
            return self.enter(self, found.fget, [Known(owner)], {})  # it need not be constant
        if not hasattr(owner, name):
            self.refuse(f"{owner!r} has no attribute {name!r}")
        self._note(owner, name)
        return Known(getattr(owner, name))

    def _note(self, owner: Any, name: str) -> None:
        self.unit.constants.note(owner, name, lambda: getattr(owner, name, ABSENT))

    def _own_attribute(self, name: str) -> ast.expr:
        found = inspect.getattr_static(self.env, name, ABSENT)
        if found is gymnasium.Env.np_random or name == "_np_random":
            return self.on_state("stream", None)
        if found is gymnasium.Env.unwrapped or name == "__class__":
            return Known(type(self.env) if name == "__class__" else ENV)
        if isinstance(found, property):
            return self.enter(self, found.fget, [Known(ENV)], {})
        if self.is_field(name):
            if name not in vars(self.env):
                self._note(type(self.env), name)
            return self.read(name)
        self._note(self.env, name)
        value = getattr(self.env, name)
        if isinstance(value, MethodType) and value.__self__ is self.env:
            value = MethodType(value.__func__, ENV)
        self.unit.frozen[name] = getattr(self.env, name)
        self.unit.frozen_at.setdefault(name, self.line)
        return Known(value)

    def read(self, name: str) -> ast.expr:
        self.unit.whole_reads[name] += 1
        return self.on_state("read", name)

    def takes_elements(self, node: ast.expr) -> None:
        """Call where a tuple and an array of the same numbers would do alike."""
        if (helper := self.role_of(node)).role == "read":
            self.unit.whole_reads[helper.argument] -= 1

    def is_field(self, name: str) -> bool:
        """If so, each env holds it from now on."""
        if isinstance(inspect.getattr_static(self.env, name, None), property):
            return False
        value = getattr(self.env, name, ABSENT)
        if name in self.unit.stored or value is ABSENT or is_data(value):
            self.unit.fields.setdefault(name, self.line)
        return name in self.unit.fields

    def store(self, name: str, value: ast.expr) -> ast.expr:
        """`self.name = value`."""
        if name in ("np_random", "_np_random"):
            self.refuse(f"the env must not replace its random stream: {_OWN_STREAM}")
        found = inspect.getattr_static(self.env, name, None)
        if isinstance(found, property):
            return self.enter(self, found.fset, [Known(ENV), value], {})
        self.unit.stored.setdefault(name, self.line)
        self.unit.fields.setdefault(name, self.line)
        return self.on_state("write", name, value)

    def role_of(self, node: ast.expr) -> Helper:
        """The helper that a translated expression calls."""
        is_call = isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
        return self.unit.helpers.get(node.func.id if is_call else "", Helper(""))  # type: ignore[attr-defined]
