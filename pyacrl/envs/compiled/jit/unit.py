"""An env's methods after translation: functions that run in Python and in Numba alike."""

import ast
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pyacrl.envs.compiled.jit.constants import Constants
from pyacrl.envs.compiled.jit.refusal import Line

FILE = "<compiled env>"  # whose line n is `Unit.lines[n]`
STATE = "_state_"  # every function's first parameter
ENV, SEED = object(), object()  # stand for `self`, and for `reset`'s seed


class Raised(Exception):
    """From a `raise` or an `assert` of the user's. The running line says which."""


class Helper(NamedTuple):
    """A global name of the functions. The rehearsal and the build each give it a meaning."""

    role: str
    argument: Any = None


class Raise(NamedTuple):
    """What is needed to make the user's exception in Python afterwards."""

    expression: ast.expr
    namespace: dict[str, Any]
    noted: list[str]  # the locals that it reads, whose values the code keeps


@dataclass
class Unit:
    stored: dict[str, Line]  # attributes that are assigned to
    functions: list[ast.FunctionDef] = field(default_factory=list)
    entries: dict[str, str] = field(default_factory=dict)  # a method's name to its function's
    helpers: dict[str, Helper] = field(default_factory=dict)
    lines: list[Line | None] = field(default_factory=lambda: [None])
    raises: dict[int, Raise] = field(default_factory=dict)
    fields: dict[str, Line] = field(default_factory=dict)  # attributes that each env holds
    updated: set[str] = field(default_factory=set)  # those plainly written to in place
    # Reads of each that would tell a tuple from an array, unlike an index or a NumPy function.
    whole_reads: Counter[str] = field(default_factory=Counter)
    frozen: dict[str, Any] = field(default_factory=dict)  # attributes that are part of the code
    frozen_at: dict[str, Line] = field(default_factory=dict)  # where each is first read
    constants: Constants = field(default_factory=Constants)

    def define(
        self, meaning: Callable[[str, Helper], Any], decorate: Callable[[Any], Any]
    ) -> dict[str, Any]:
        """The entries by method."""
        namespace = {name: meaning(name, helper) for name, helper in self.helpers.items()}
        exec(compile(ast.Module([*self.functions], []), FILE, "exec"), namespace)
        for function in self.functions:
            namespace[function.name] = decorate(namespace[function.name])
        return {method: namespace[name] for method, name in self.entries.items()}
