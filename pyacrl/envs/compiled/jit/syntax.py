"""Finds a function's syntax tree, and makes the small trees that translation is built of."""

import ast
import inspect
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from pyacrl.envs.compiled.jit.refusal import Line, refusal


class Known(ast.expr):
    """An expression whose value is known before the env runs."""

    def __init__(self, value: Any = None) -> None:
        super().__init__()
        self.value = value


class Local(NamedTuple):
    """A function that is defined inside another, whose scope is `home`."""

    tree: ast.FunctionDef
    home: Any


def definition(function: FunctionType, caller: Line | None) -> ast.FunctionDef:
    """With the line numbers of its file."""
    code = function.__code__
    if code.co_name == "<lambda>":
        raise refusal("a lambda does not compile: write it with def", caller)
    try:
        lines, first = inspect.getsourcelines(code)
        is_indented = lines[0][0].isspace()
        tree: Any = ast.parse("if True:\n" * is_indented + "".join(lines)).body[0]
        tree = tree.body[0] if is_indented else tree
    except (OSError, SyntaxError):
        tree = None
    if not isinstance(tree, ast.FunctionDef) or not _is_source_of(tree, code):
        raise refusal(
            f"the source of {function.__qualname__} cannot be found: define it in a file or a "
            "notebook's cell, and start again if that file has changed",
            caller,
        )
    return ast.increment_lineno(tree, first - 1 - is_indented)


def _is_source_of(tree: ast.FunctionDef, code: CodeType) -> bool:
    """A file that was edited since its import most often differs in a number."""
    if tree.name != code.co_name:
        return False
    if "@pytest_ar" in code.co_names:  # its asserts were rewritten
        return True
    try:
        module = compile(ast.Module([tree], []), "", "exec", dont_inherit=True)
    except SyntaxError:  # for `nonlocal`, which is refused anyway
        return True
    return _numbers(code) <= _numbers(module)


def _numbers(value: Any) -> set[Any]:
    members = value.co_consts if isinstance(value, CodeType) else value
    if isinstance(members, tuple | frozenset):
        return set().union(*map(_numbers, members))
    return {value} if type(value) in (int, float) and value == value else set()


def names_in(
    node: ast.AST, context: type[ast.expr_context], is_outermost: bool = True
) -> list[str]:
    """With repeats. A comprehension's or an inner function's variables count only as read."""
    if isinstance(node, ast.Name):
        return [node.id] if isinstance(node.ctx, context) else []
    if isinstance(node, ast.comprehension) and context is ast.Store:
        return []
    if isinstance(node, ast.FunctionDef) and context is ast.Store and not is_outermost:
        return [node.name]
    return [
        name for child in ast.iter_child_nodes(node) for name in names_in(child, context, False)
    ]


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def assign(name: str, value: ast.expr) -> ast.Assign:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def call(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(load(name), [*arguments], [])


def function(name: str, parameters: list[str], body: list[ast.stmt]) -> ast.FunctionDef:
    tree: Any = ast.parse(f"def {name}({', '.join(parameters)}): pass").body[0]
    tree.body = body or tree.body
    made: ast.FunctionDef = tree
    return made


def as_loop(node: ast.ListComp | ast.GeneratorExp, reducer: Any) -> list[ast.stmt]:
    """A function's body that gives the list, or what `any` or `all` would, stopping as they do."""
    before, inner, after = {
        None: ("_out_ = []", "_out_.append(_item_)", "return _out_"),
        any: ("pass", "if _item_: return True", "return False"),
        all: ("pass", "if not _item_: return False", "return True"),
    }[reducer]
    body: list[ast.stmt] = [assign("_item_", node.elt), *ast.parse(inner).body]
    for loop in reversed(node.generators):
        for test in reversed(loop.ifs):
            body = [ast.If(test, body, [])]
        body = [ast.For(loop.target, loop.iter, body, [])]
    body = [*ast.parse(before).body, *body, *ast.parse(after).body]
    put_on_line(ast.Module(body, []), node.lineno)
    return body


def as_steps(node: ast.Compare) -> list[ast.stmt]:
    """A function's body that gives `a < b < c`, and works each of them out once at most."""
    body: list[ast.stmt] = [assign("_side_0", node.left)]
    for i, (op, side) in enumerate(zip(node.ops, node.comparators, strict=True)):
        holds = ast.Compare(load(f"_side_{i}"), [op], [load(f"_side_{i + 1}")])
        stop = ast.If(ast.UnaryOp(ast.Not(), holds), [ast.Return(ast.Constant(False))], [])
        body += [assign(f"_side_{i + 1}", side), stop]
    body.append(ast.Return(ast.Constant(True)))
    put_on_line(ast.Module(body, []), node.lineno)
    return body


def put_on_line(node: ast.AST, number: int, keeps_own: bool = False) -> None:
    each: Any
    for each in ast.walk(node):
        if not (keeps_own and hasattr(each, "lineno")):
            each.lineno = each.end_lineno = number
            each.col_offset = each.end_col_offset = 0


def ends(body: list[ast.stmt]) -> bool:
    """Whether nothing after these statements can run."""
    last = body[-1] if body else None
    if isinstance(last, ast.If):
        return ends(last.body) and ends(last.orelse)
    return isinstance(last, ast.Return | ast.Raise | ast.Break | ast.Continue)
