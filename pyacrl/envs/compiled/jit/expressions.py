"""Translates expressions. What is known beforehand is worked out now."""

import ast
import copy
import enum
import itertools
import operator
import warnings
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import gymnasium
import numpy as np

from pyacrl.envs.compiled.jit import library, syntax
from pyacrl.envs.compiled.jit.arithmetic import ARITHMETIC, COMPARISONS
from pyacrl.envs.compiled.jit.draws import DRAWS
from pyacrl.envs.compiled.jit.scope import Scope, is_library
from pyacrl.envs.compiled.jit.syntax import Known, Local
from pyacrl.envs.compiled.jit.toolkit import extending
from pyacrl.envs.compiled.jit.unit import ENV, SEED

Keywords = dict[str, ast.expr]

_SIGNS: dict[str, Any] = {"USub": operator.neg, "UAdd": operator.pos, "Invert": operator.invert}
_VIEWING = ("evened", "fetch")
_PURE = (len, int, float, bool, abs, min, max, isinstance, np.iinfo, np.finfo)
_DROPPED = (warnings.warn, gymnasium.logger.warn)
_SPACES = (gymnasium.spaces.Discrete, gymnasium.spaces.MultiDiscrete, gymnasium.spaces.Box)
_INSTEAD = {
    "Lambda": "give it a name first",
    "JoinedStr": "text can be made only in a `raise` or an `assert`",
    "Set": "use a tuple, or an array of flags",
    "SetComp": "use an array of flags",
    "DictComp": "write the dict's keys out",
    "NamedExpr": "put := first in its statement, or assign in one of its own",
    "Starred": "write the elements out",
    "GeneratorExp": "use a list comprehension",
}


def _is(value: Any, options: Any) -> bool:
    return any(value is each for each in options)


def _known(*nodes: ast.expr) -> list[Any] | None:
    """Their values, if all are known. The seed is not: it is None in most resets."""
    values = [each.value for each in nodes if isinstance(each, Known) and each.value is not SEED]
    return values if len(values) == len(nodes) else None


def text_of(node: ast.expr) -> str | None:
    return node.value if isinstance(node, Known) and type(node.value) is str else None


class Expressions(ast.NodeVisitor):
    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    def value(self, node: ast.expr) -> ast.expr:
        return self.scope.value(self.visit(node))

    def sequence(self, node: ast.expr) -> ast.expr:
        """To be looped over or indexed."""
        is_tuple = isinstance(node, ast.Tuple | Known) or self._holds_tuple(node)
        return self.scope.use("evened", None, node) if is_tuple else node

    def _holds_tuple(self, node: ast.expr) -> bool:
        role, name = self.scope.role_of(node)
        return role == "read" and isinstance(getattr(self.scope.env, name, None), tuple | list)

    def _holds_list(self, node: ast.expr) -> bool:
        role, name = self.scope.role_of(node)
        return role == "read" and type(getattr(self.scope.env, name, None)) is list

    def generic_visit(self, node: ast.AST) -> Any:
        advice = _INSTEAD.get(type(node).__name__, "write it with plain statements")
        self.scope.refuse(f"`{ast.unparse(node)}` does not compile: {advice}")

    def visit_Known(self, node: Known) -> ast.expr:
        return node

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        return Known(node.value)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self.scope.name(node.id)

    def visit_Tuple(self, node: ast.Tuple) -> ast.expr:
        members = [self.visit(each) for each in node.elts]
        if (
            (values := _known(*members)) is not None
            and not _is(None, values)
            and not _is(..., values)
        ):
            return Known(tuple(values))
        return ast.Tuple([*map(self.scope.value, members)], ast.Load())

    def visit_List(self, node: ast.List) -> ast.expr:
        return ast.List([*map(self.value, node.elts)], ast.Load())

    def visit_Slice(self, node: ast.Slice) -> ast.expr:
        parts = (node.lower, node.upper, node.step)
        return ast.Slice(*(each and self.value(each) for each in parts))

    def visit_Dict(self, node: ast.Dict) -> ast.expr:
        made: ast.expr = self.scope.use("empty", None)
        for i, (key, value) in enumerate(zip(node.keys, node.values, strict=True)):
            if key is None and i == 0:
                made = self.value(value)
            elif key is None or (text := text_of(self.visit(key))) is None:
                self.scope.refuse(
                    "a dict that is made while the env runs must have its keys written out as "
                    "strings, with ** at the start only. Make any other in __init__"
                )
            else:
                made = self.scope.use("put", text, made, self.visit(value))
        return made

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp, reducer: Any = None) -> Any:
        return self.scope.enter(self.scope, syntax.as_loop(copy.deepcopy(node), reducer), [], {})

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        owner = self.visit(node.value)
        if isinstance(owner, Known):
            return self.scope.attribute(owner.value, node.attr)
        if node.attr not in library.ATTRIBUTES:
            self.scope.refuse(f"the attribute .{node.attr} does not compile: use plain arrays")
        return ast.Attribute(owner, node.attr, ast.Load())

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        return self.item(self.visit(node.value), self.visit(node.slice))

    def item(self, owner: ast.expr, index: ast.expr) -> ast.expr:
        scope = self.scope
        if values := _known(owner, index):
            try:
                return Known(values[0][values[1]])
            except (LookupError, TypeError) as error:
                scope.refuse(f"this raises {error!r}")
        if (key := text_of(index)) is not None:
            return scope.use("get", key, owner)
        if isinstance(owner, Known) and type(owner.value) is dict:
            index = scope.use("position", None, Known(tuple(owner.value)), index)
            owner = Known(tuple(owner.value.values()))
        if not isinstance(index, ast.Slice):
            scope.takes_elements(owner)
        if not isinstance(index, Known | ast.Slice | ast.Tuple):
            return scope.use("fetch", None, self.sequence(owner), self.index(index))
        return ast.Subscript(scope.value(owner), self.index(index), ast.Load())

    def index(self, index: ast.expr) -> ast.expr:
        """A list there means an array, and not the tuple that it is otherwise held as."""
        role, name = self.scope.role_of(index)
        held = getattr(self.scope.env, name, None) if role == "read" else getattr(index, "value", 0)
        if isinstance(index, ast.List) or isinstance(held, list):
            return self.scope.use("function", np.array, index)
        return self.scope.value(index)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        test = self.visit(node.test)
        if values := _known(test):
            return self.visit(node.body if values[0] else node.orelse)
        return ast.IfExp(self.scope.value(test), self.value(node.body), self.value(node.orelse))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        members = []
        for each in node.values:
            member = self.visit(each)
            is_final = (values := _known(member)) and bool(values[0]) == isinstance(node.op, ast.Or)
            if is_final or not values or each is node.values[-1]:
                members.append(member)
            if is_final:
                break
        if len(members) == 1:
            return members[0]  # type: ignore[no-any-return]
        return ast.BoolOp(node.op, [*map(self.scope.value, members)])

    def test(self, node: ast.expr) -> Any:
        """Only its truth matters, so `flag and False` is known, unless it calls something."""
        test = self.visit(node)
        calls = any(isinstance(each, ast.Call) for each in ast.walk(node))
        if isinstance(test, ast.BoolOp) and isinstance(test.values[-1], ast.Constant) and not calls:
            last = test.values[-1].value
            return Known(last) if bool(last) == isinstance(test.op, ast.Or) else test
        return test

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        operand, name = self.visit(node.operand), type(node.op).__name__
        if values := _known(operand):
            return Known(_SIGNS.get(name, operator.not_)(values[0]))
        if name == "USub":
            return self.scope.use("negative", None, operand)
        if name == "Invert":
            return self.scope.use("invert", None, operand)
        return ast.UnaryOp(node.op, self.scope.value(operand))

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        left, right, name = self.visit(node.left), self.visit(node.right), type(node.op).__name__
        if name == "MatMult":
            return self._library(np.matmul, [left, right], {})
        if (values := _known(left, right)) and all(np.isscalar(each) for each in values):
            try:
                return Known(ARITHMETIC[name][0](*values))
            except ArithmeticError:
                pass  # it may never be reached
        return self.scope.use("binary", name, left, right)

    def visit_Compare(self, node: ast.Compare) -> Any:
        if len(node.ops) > 1:
            return self._chain(node)
        scope, name, other = self.scope, type(node.ops[0]).__name__, node.comparators[0]
        if name in COMPARISONS:
            left, right = self.visit(node.left), self.visit(other)
            if values := _known(left, right):
                return Known(COMPARISONS[name](*values))
            return scope.use("comparison", name, left, right)
        if name in ("In", "NotIn"):
            is_listed = isinstance(other, ast.List | ast.Set)
            other = ast.Tuple(other.elts, ast.Load()) if is_listed else other  # type: ignore[attr-defined]
            found = self._contains(self.visit(node.left), self.visit(other))
        else:
            found = self._is_same(self.visit(node.left), self.visit(other))
        if "Not" not in name:
            return found
        return Known(not found.value) if isinstance(found, Known) else ast.UnaryOp(ast.Not(), found)

    def _chain(self, node: ast.Compare) -> Any:
        sides = [node.left, *node.comparators]
        if any(isinstance(each, ast.Call) for side in sides[1:-1] for each in ast.walk(side)):
            return self.scope.enter(self.scope, syntax.as_steps(copy.deepcopy(node)), [], {})
        pairs = zip(sides, node.ops, sides[1:], strict=False)
        return self.visit(ast.BoolOp(ast.And(), [ast.Compare(a, [op], [b]) for a, op, b in pairs]))

    def _contains(self, member: ast.expr, group: ast.expr) -> ast.expr:
        if values := _known(member, group):
            return Known(values[0] in values[1])
        if (key := text_of(member)) is not None:
            return self.scope.use("find", key, group)
        if isinstance(group, Known) and isinstance(group.value, gymnasium.Space):
            return self._in_space(group.value, member)
        if isinstance(group, Known) and isinstance(group.value, dict | set | frozenset):
            group = Known(tuple(group.value))
        return self.scope.use("contains", None, self.sequence(group), member)

    def _in_space(self, space: Any, member: ast.expr) -> ast.expr:
        if type(space) in (gymnasium.spaces.Dict, gymnasium.spaces.Tuple) and len(space):
            keys = [*space] if type(space) is gymnasium.spaces.Dict else range(len(space))
            each = [self._in_space(space[key], self._member(member, key)) for key in keys]
            return ast.BoolOp(ast.And(), each) if len(each) > 1 else each[0]
        if type(space) is gymnasium.spaces.MultiBinary:
            space = gymnasium.spaces.MultiDiscrete(np.full(space.shape, 2))
        if type(space) not in _SPACES:
            self.scope.refuse(f"{type(space).__name__}.contains does not compile: leave it out")
        is_box = isinstance(space, gymnasium.spaces.Box)
        sizes = None if is_box else getattr(space, "nvec", None) if space.shape else space.n
        limits = (space.low, space.high) if is_box else (space.start, space.start + sizes - 1)
        return self.scope.use("within", None, member, *map(Known, limits))

    def _member(self, owner: ast.expr, key: str | int) -> ast.expr:
        if isinstance(key, str):
            return self.scope.use("get", key, owner)
        return ast.Subscript(self.scope.value(owner), ast.Constant(key), ast.Load())

    def _is_same(self, left: ast.expr, right: ast.expr) -> ast.expr:
        if values := _known(left, right):
            return Known(values[0] is values[1])
        left = self.scope.value(left)
        if not (isinstance(right, Known) and right.value is None):
            self.scope.refuse("`is` compiles only as `is None`: use ==")
        role, name = self.scope.role_of(left)
        if role == "read":
            self.scope.takes_elements(left)
            return self.scope.on_state("is_none", name)
        return ast.Compare(left, [ast.Is()], [ast.Constant(None)])

    def visit_Call(self, node: ast.Call) -> Any:
        scope, target = self.scope, node.func
        if isinstance(target, ast.Attribute) and ast.unparse(target.value).startswith("super("):
            callee = self._inherited(target)
        elif isinstance(target, ast.Attribute):
            if not isinstance(owner := self.visit(target.value), Known):
                return self._method(owner, target.attr, node)
            if type(owner.value) is list and target.attr == "copy":
                return scope.use("function", list, owner)
            if isinstance(owner.value, np.ndarray | np.generic):
                return self._method(scope.value(owner), target.attr, node)
            callee = scope.attribute(owner.value, target.attr)
        else:
            callee = self.visit(target)
        if not isinstance(callee, Known):
            scope.refuse("which function is called must be known beforehand: choose with `if`")
        function = callee.value
        if _is(function, _DROPPED):
            return Known(None)
        if function is dict and not node.args:
            keys = [each.arg and ast.Constant(each.arg) for each in node.keywords]
            return self.visit_Dict(ast.Dict(keys, [each.value for each in node.keywords]))  # type: ignore[arg-type]
        if node.args and isinstance(first := node.args[0], ast.GeneratorExp):
            if _is(function, (any, all)):
                return self.visit_ListComp(first, function)
            node = ast.Call(
                target,
                [
                    ast.copy_location(ast.ListComp(first.elt, first.generators), first),
                    *node.args[1:],
                ],
                node.keywords,
            )
        if function is np.array and node.args and isinstance(listed := node.args[0], ast.List):
            function, node = self._without_stars(node, listed)
        if function is print:
            scope.refuse("print does not compile: take it out, or put the number in `info`")
        return self._call(function, *self._arguments(node))

    def _without_stars(self, node: ast.Call, listed: ast.List) -> tuple[Any, ast.Call]:
        """np.array([*a, b]) is np.asarray(np.concatenate([a, [b]]))."""
        if not any(isinstance(each, ast.Starred) for each in listed.elts):
            return np.array, node
        pieces = [
            each.value if isinstance(each, ast.Starred) else ast.List([each], ast.Load())
            for each in listed.elts
        ]
        joined = ast.Call(Known(np.concatenate), [ast.List(pieces, ast.Load())], [])
        return np.asarray, ast.Call(node.func, [joined, *node.args[1:]], node.keywords)

    def _arguments(self, node: ast.Call) -> tuple[list[ast.expr], Keywords]:
        arguments, keywords = [*map(self.visit, node.args)], {}
        for each in node.keywords:
            value = self.visit(each.value)
            if each.arg is not None:
                keywords[each.arg] = value
            elif isinstance(value, Known) and isinstance(value.value, dict):
                keywords |= {name: Known(member) for name, member in value.value.items()}
            else:
                self.scope.refuse("** does not compile here: write the arguments out")
        return arguments, keywords

    def _inherited(self, node: ast.Attribute) -> ast.expr:
        named = node.value.args[:1] if isinstance(node.value, ast.Call) else []
        child = self.visit(named[0]).value if named else self.scope.namespace.get("__class__")
        if not isinstance(child, type) or not isinstance(self.scope.env, child):
            self.scope.refuse("super() compiles only in the env's own methods")
        found = getattr(super(child, self.scope.env), node.attr, None)
        is_own = isinstance(found, MethodType) and found.__self__ is self.scope.env
        return Known(MethodType(found.__func__, ENV) if is_own else found)  # type: ignore[union-attr]

    def _method(self, owner: ast.expr, name: str, node: ast.Call) -> ast.expr:
        scope = self.scope
        if name not in library.METHODS and name not in DRAWS:
            scope.refuse(f"the method .{name}() does not compile: write it as a loop over an array")
        operands = self._arguments(node)
        arguments, keywords = [owner, *operands[0]], operands[1]
        if name == "copy" and self._holds_list(owner):  # compiled code may hold it as a tuple
            return scope.use("function", list, owner)
        if name == "astype" and len(arguments) > 1:
            arguments[1] = _as_dtype(arguments[1])
        if name in library.WRITING_METHODS and len(arguments) > (i := int(name == "shuffle")):
            arguments[i] = self.writable(arguments[i])
        elif name in library.CHANGING_LISTS:  # left as it is, since its type may follow from this
            self.writable(owner)
            if name == "append" and scope.role_of(owner).role == "read":
                return scope.use("append", None, *arguments)
        made = self._with(
            scope.helper("method", name), arguments, keywords, name not in library.ON_LISTS
        )
        if name not in DRAWS and library.METHODS[name] is None:
            made = ast.Call(
                ast.Attribute(made.args[0], name, ast.Load()), made.args[1:], made.keywords
            )
        return made if name in DRAWS else scope.use("result", None, made)

    def writable(self, node: ast.expr) -> ast.expr:
        root = node
        while isinstance(root, ast.Subscript) or self.scope.role_of(root).role in _VIEWING:
            root = root.value if isinstance(root, ast.Subscript) else root.args[0]  # type: ignore[attr-defined]
        if isinstance(root, Known):
            self.scope.refuse(
                "this changes something that is global, or fixed in __init__: keep what changes in "
                "numbers and arrays that are attributes of self"
            )
        if (helper := self.scope.role_of(root)).role == "read":
            self.scope.unit.updated.add(helper.argument)
        elif isinstance(root, ast.Name) and root.id in self.scope.aliases:
            self.scope.unit.updated.add(self.scope.aliases[root.id])
        return self.scope.use("writable", None, node)

    def _call(self, function: Any, arguments: list[ast.expr], keywords: Keywords) -> Any:
        scope, values = self.scope, _known(*arguments)
        owner = getattr(function, "__self__", None)
        if _is(function, (hasattr, getattr)) and values and len(values) > 1:
            return self._reflect(function, *values)
        is_lookup = isinstance(function, BuiltinMethodType) and type(owner) is dict
        is_pure = _is(function, _PURE) or (is_lookup and function.__name__ == "get")
        if is_lookup and is_pure and (key := _known(*arguments[:1])) and not values:
            is_found = key[0] in owner  # type: ignore[operator]
            if not is_found or self.scope.role_of(arguments[1]).role == "read":
                return Known(function(*key)) if is_found else arguments[1]
        if is_pure and values and not keywords and not _is(ENV, values):
            return Known(function(*values))
        if isinstance(owner, gymnasium.Space) and function.__name__ == "contains":
            return self._in_space(owner, *arguments)
        if owner is ENV and function.__func__ is gymnasium.Env.reset:
            seed = keywords.get("seed", Known(None))
            if arguments or not (isinstance(seed, Known) and _is(seed.value, (SEED, None))):
                scope.refuse("pass the seed on as it is: super().reset(seed=seed)")
            return Known(None)
        if function is round and len(arguments) + len(keywords) == 2:
            return scope.use("round", None, *arguments, *keywords.values())
        if function is tuple and len(arguments) == 1:
            return scope.use("tuple", None, *arguments)
        if isinstance(function, type) and issubclass(function, enum.IntEnum) and arguments:
            return self.item(Known({int(each): each for each in function}), arguments[0])
        if _is(function, library.FUNCTIONS):
            return self._library(function, arguments, keywords)
        if extending.is_jitted(function):
            return self._with(scope.helper("constant", function), arguments, keywords, False)
        if isinstance(function, Local):
            return scope.enter(scope, function, arguments, keywords)
        if function is pow and len(arguments) == 2:
            return scope.use("binary", "Pow", *arguments)
        self._require_own(function, owner)
        if isinstance(function, MethodType):
            function, arguments = function.__func__, [Known(owner), *arguments]
        return scope.enter(scope, function, arguments, keywords)

    def _require_own(self, function: Any, owner: Any) -> None:
        name = getattr(function, "__qualname__", repr(function))
        module = str(getattr(function, "__module__", None) or type(owner).__module__)
        if (
            "random" in module.split(".")
            or isinstance(owner, gymnasium.Space)
            or "seeding" in module
        ):
            self.scope.refuse(
                f"{name} uses a random stream that is not the env's: draw from self.np_random, "
                "which super().reset(seed=seed) seeds"
            )
        if is_library(function) or not isinstance(function, FunctionType | MethodType):
            self.scope.refuse(
                f"{name} is not among the functions that compile: call it in __init__ and keep the "
                "result, or write it as a loop over arrays"
            )

    def _reflect(self, function: Any, owner: Any, name: str, *default: Any) -> ast.expr:
        scope = self.scope
        if owner is not ENV:
            return Known(function(owner, name, *default))
        if not scope.is_field(name):
            found = scope.attribute(ENV, name)
            return Known(True) if function is hasattr else found
        missing = scope.on_state("is_missing", name)
        if function is hasattr:
            return ast.UnaryOp(ast.Not(), missing)
        read = scope.read(name)
        return ast.IfExp(missing, scope.value(Known(default[0])), read) if default else read

    def _library(self, function: Any, arguments: list[ast.expr], keywords: Keywords) -> ast.expr:
        scope = self.scope
        is_ufunc = isinstance(function, np.ufunc)
        if "out" in keywords or (is_ufunc and len(arguments) > function.nin):
            scope.refuse("`out` does not compile: assign the result")
        if function is np.array and arguments:
            scope.takes_elements(arguments[0])
        if function in library.ON_ARRAYS:
            count = library.ON_ARRAYS[function]
            firsts = [scope.use("numeric", None, _tupled(each)) for each in arguments[:count]]
            arguments = [*firsts, *arguments[count:]]
        elif function in (min, max, enumerate, zip, list, sorted, reversed) and not keywords:
            is_loop = len(arguments) == 1 or function is zip
            arguments = [self.sequence(each) if is_loop else each for each in arguments]
        is_numpy = getattr(function, "__module__", "numpy") not in ("builtins", "math")
        made = self._with(scope.helper("function", function), arguments, keywords, is_numpy)
        return scope.use("result", None, made) if is_numpy or function is abs else made

    def _with(
        self, name: str, arguments: list[ast.expr], keywords: Keywords, takes_tuples: bool
    ) -> ast.Call:
        """With `takes_tuples`, a list that is written out is never made."""
        keywords = {k: _as_dtype(v) if k == "dtype" else v for k, v in keywords.items()}
        values = [
            _tupled(each) if takes_tuples else each
            for each in itertools.chain(arguments, keywords.values())
        ]
        values = [*map(self.scope.value, values)]
        named = map(ast.keyword, keywords, values[len(arguments) :])
        return ast.Call(syntax.load(name), values[: len(arguments)], [*named])


def _as_dtype(node: ast.expr) -> ast.expr:
    return node if (name := text_of(node)) is None else Known(np.dtype(name))


def _tupled(node: ast.expr) -> ast.expr:
    if isinstance(node, ast.List) and node.elts:
        return ast.Tuple([*map(_tupled, node.elts)], ast.Load())
    return node
