"""Translates an env's `reset`, `step` and `action_masks`, and all that they call."""

import ast
import copy
import functools
import inspect
from types import FunctionType, MethodType
from typing import Any

from pyacrl.envs.compiled.jit import sugar, syntax, unbound
from pyacrl.envs.compiled.jit.refusal import Line, refusal
from pyacrl.envs.compiled.jit.scope import Scope, is_data, namespace_of, outer_value
from pyacrl.envs.compiled.jit.statements import Statements
from pyacrl.envs.compiled.jit.syntax import Known, Local
from pyacrl.envs.compiled.jit.unit import ENV, SEED, STATE, Unit


def translate(env: Any) -> Unit:
    for hook in ("__setattr__", "__getattribute__"):
        if getattr(type(env), hook) is not getattr(object, hook):
            raise refusal(f"{type(env).__name__} defines {hook}, which would never be called")
    stored: dict[str, Line] = {}
    while True:  # an attribute that was taken as fixed may turn out to be assigned to further on
        unit, known = Unit(stored), len(stored)
        try:
            _Translator(unit, env).add_entries()
        except ValueError:
            if len(stored) == known:
                raise
            continue
        if not unit.frozen.keys() & stored.keys():
            return unit


class _Translator:
    def __init__(self, unit: Unit, env: Any) -> None:
        self._unit, self._env = unit, env
        self._made: dict[Any, tuple[str | None, Any]] = {}  # no name until it is whole

    def add_entries(self) -> None:
        calls = {"reset": "self.reset(seed=seed)", "step": "self.step(action)"}
        if callable(getattr(self._env, "action_masks", None)):
            calls["action_masks"] = "self.action_masks()"
        for method, call in calls.items():
            found = getattr(self._env, method)
            if not isinstance(found, MethodType):
                raise refusal(f"{method} must be a method of the env's class")
            code, body = found.__func__.__code__, ast.parse(f"return {call}").body
            syntax.put_on_line(body[0], code.co_firstlineno)
            before = len(self._unit.functions)
            parameters = ["action"] if method == "step" else []
            namespace = {"self": ENV, "seed": SEED}
            outer = self._add(code.co_filename, namespace, parameters, body)
            # The method itself will do where it takes nothing more, and compiles sooner.
            inner = self._unit.functions[-2:][0]
            is_alike = len(self._unit.functions) > before + 1 and len(inner.args.args) == 1 + len(
                parameters
            )
            self._unit.entries[method] = inner.name if is_alike else outer

    def _add(
        self, file: str, namespace: dict[str, Any], parameters: list[str], body: list[ast.stmt]
    ) -> str:
        variables = {*parameters, *syntax.names_in(ast.Module(body, []), ast.Store)}
        scope = Scope(self._unit, self._env, self._enter, file, namespace, variables)
        body = unbound.guarded(scope, Statements(scope, body).block(body), parameters)
        made = syntax.function(
            f"_translated_{len(self._unit.functions)}", [STATE, *parameters], body
        )
        syntax.put_on_line(made, 1, keeps_own=True)
        self._unit.functions.append(made)
        return made.name

    def _enter(
        self, caller: Scope, target: Any, arguments: list[ast.expr], keywords: dict[str, ast.expr]
    ) -> ast.expr:
        """`target` is a function, or statements that stand for an expression."""
        if isinstance(target, list):
            module = ast.Module(target, [])
            free = set(syntax.names_in(module, ast.Load)) - set(syntax.names_in(module, ast.Store))
            given: dict[str, ast.expr] = {
                n: syntax.load(n) for n in sorted(free & caller.variables)
            }
            name = self._add(caller.file, dict(caller.namespace), [*given], target)
        elif isinstance(target, Local):
            name, given = self._inner(caller, target, arguments, keywords)
        else:
            name, given = self._specialised(caller, target, arguments, keywords)
        call = syntax.call(name, syntax.load(STATE), *map(caller.value, given.values()))
        return caller.on_state("mark", None, Known(caller.mark), call)

    def _inner(
        self, caller: Scope, target: Local, arguments: list[ast.expr], keywords: dict[str, ast.expr]
    ) -> tuple[str, dict[str, ast.expr]]:
        """It is passed the variables that it reads from around it, as they are at the call."""
        tree, home = target
        parameters = [each.arg for each in (*tree.args.posonlyargs, *tree.args.args)]
        given = dict(zip(parameters, arguments, strict=False)) | keywords
        if len(arguments) + len(keywords) != len(parameters) or given.keys() != {*parameters}:
            caller.refuse(f"{tree.name} takes {', '.join(parameters) or 'no arguments'}")
        read = {*syntax.names_in(ast.Module(tree.body, []), ast.Load)}
        outer = sorted((read & home.variables) - {*parameters, *syntax.names_in(tree, ast.Store)})
        if tree.name in read or (outer and caller is not home):
            caller.refuse(f"{tree.name} cannot be called from here: make it a method")
        given |= {name: syntax.load(name) for name in outer}
        return self._add(home.file, dict(home.namespace), [*given], copy.deepcopy(tree.body)), given

    def _specialised(
        self, caller: Scope, target: Any, arguments: list[ast.expr], keywords: dict[str, ast.expr]
    ) -> tuple[str, dict[str, ast.expr]]:
        """Arguments that are not data, such as `self` and None, become part of the function."""
        if not isinstance(target, FunctionType):
            caller.refuse(f"{target!r} is not a Python function")
        tree = sugar.plainer(syntax.definition(target, caller.line))
        given = _bound(caller, target, arguments, keywords)
        present = []
        for each, node in given.items():
            is_none = isinstance(node, Known) and node.value is None
            if is_none and sugar.drop_empty_default(tree, each):
                given[each] = Known({})
            elif caller.role_of(node).role == "read" or (isinstance(node, Known) and not is_none):
                sugar.drop_default(tree, each)
                present.append(each)
        assigned = syntax.names_in(tree, ast.Store)
        fixed = {
            name: node.value
            for name, node in given.items()
            if isinstance(node, Known) and not is_data(node.value) and name not in assigned
        }
        given = {name: node for name, node in given.items() if name not in fixed}
        key = target, tuple(given), *present, *((name, id(x)) for name, x in fixed.items())
        if key not in self._made:
            self._made[key] = None, fixed
            loaded = syntax.names_in(ast.Module(tree.body, []), ast.Load)
            for each in sorted({*loaded} - {*assigned, *given, *fixed}):
                read = functools.partial(outer_value, target, each)
                self._unit.constants.note(target, each, read)
            file, namespace = target.__code__.co_filename, namespace_of(target) | fixed
            self._made[key] = self._add(file, namespace, [*given], tree.body), fixed
        if (name := self._made[key][0]) is None:
            caller.refuse(f"{target.__name__} calls itself: write it as a loop")
        return name, given


def _bound(
    caller: Scope, target: FunctionType, arguments: list[ast.expr], keywords: dict[str, ast.expr]
) -> dict[str, ast.expr]:
    """Each parameter's argument, in the order in which the call works them out."""
    signature = inspect.signature(target, follow_wrapped=False)
    try:
        bound = signature.bind(*arguments, **keywords)
    except TypeError as error:
        caller.refuse(f"{target.__qualname__} cannot be called so: {error}")
    bound.apply_defaults()
    given: dict[str, ast.expr] = {}
    for name, value in bound.arguments.items():
        kind = signature.parameters[name].kind
        if kind in (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL):
            members = value.values() if isinstance(value, dict) else value
            if (value and isinstance(value, tuple)) or not all(
                isinstance(m, Known) for m in members
            ):
                caller.refuse(f"{target.__qualname__} takes *{name}: name its parameters")
            value = {key: each.value for key, each in dict(value).items()}
        given[name] = value if isinstance(value, ast.expr) else Known(value)
    order = [*arguments, *keywords.values()]
    place = {id(node): i for i, node in enumerate(order)}
    return dict(sorted(given.items(), key=lambda item: place.get(id(item[1]), len(order))))
