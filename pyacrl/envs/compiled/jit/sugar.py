"""Rewrites a function's syntax tree, where plainer statements say the same."""

import ast
import contextlib
from typing import Any

from pyacrl.envs.compiled.jit import syntax

Body = list[ast.stmt]

# The part of a node that is worked out first, and always.
_FIRST = {ast.Compare: "left", ast.BinOp: "left", ast.UnaryOp: "operand", ast.BoolOp: "values"}
_FIRST |= {ast.If: "test", ast.IfExp: "test", ast.Assign: "value", ast.Return: "value"}


class _Plainer(ast.NodeTransformer):
    """What it leaves as it is gets refused later."""

    def visit(self, node: ast.AST) -> Any:
        made = super().visit(node)
        for each in made if isinstance(made, list) else [made]:
            if isinstance(node, ast.stmt):
                syntax.put_on_line(each, node.lineno, keeps_own=True)
        return made

    def visit_If(self, node: ast.If | ast.Assign | ast.Return) -> Body:
        self.generic_visit(node)
        holder: Any = node
        while field := _FIRST.get(type(holder)):
            child = getattr(holder, field)
            first = child[0] if isinstance(child, list) else child
            if isinstance(first, ast.NamedExpr):
                name = syntax.load(first.target.id)
                setattr(holder, field, [name, *child[1:]] if isinstance(child, list) else name)
                return [syntax.assign(name.id, first.value), node]
            holder = first
        return [node]

    visit_Return = visit_If

    def visit_Assign(self, node: ast.Assign) -> Any:
        if isinstance(node.value, ast.Lambda) and isinstance(name := node.targets[0], ast.Name):
            made = syntax.function(name.id, [], [ast.Return(node.value.body)])
            made.args, made.lineno, made.end_lineno = node.value.args, node.lineno, node.lineno
            return made if len(node.targets) == 1 else node
        return self.visit_If(node)

    def visit_While(self, node: ast.While) -> ast.While:
        self.generic_visit(node)
        if node.orelse or not syntax.names_in(node.test, ast.Store):
            return node
        leave = self.visit_If(ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Break()], []))
        return ast.While(ast.Constant(True), [*leave, *node.body], [])

    def visit_Try(self, node: ast.Try) -> Any:
        """Where Python would raise a TypeError, compiled code is refused or raises it too."""
        self.generic_visit(node)
        caught = {each.type and ast.unparse(each.type) for each in node.handlers}
        return node if node.finalbody or caught != {"TypeError"} else [*node.body, *node.orelse]

    def visit_Match(self, node: ast.Match) -> Any:
        self.generic_visit(node)
        subject, rest = f"_subject_{node.lineno}", Body()
        for case in reversed(node.cases):
            if (test := _test(case.pattern, subject)) is None:
                return node
            test = ast.BoolOp(ast.And(), [test, case.guard]) if case.guard else test
            rest = [ast.If(test, case.body, rest)]
            syntax.put_on_line(rest[0], case.pattern.lineno, keeps_own=True)
        return [syntax.assign(subject, node.subject), *rest]


def _test(pattern: ast.pattern, subject: str) -> ast.expr | None:
    match pattern:
        case ast.MatchValue(value):
            return ast.Compare(syntax.load(subject), [ast.Eq()], [value])
        case ast.MatchAs(None, None):
            return ast.Constant(True)
        case ast.MatchOr(patterns):
            tests = [*filter(None, (_test(each, subject) for each in patterns))]
            return ast.BoolOp(ast.Or(), tests) if len(tests) == len(patterns) else None
    return None


def plainer(tree: ast.FunctionDef) -> ast.FunctionDef:
    _Plainer().generic_visit(tree)
    return tree


def _first_use(tree: ast.FunctionDef, name: str) -> ast.stmt | None:
    return next((x for x in tree.body if name in syntax.names_in(x, ast.expr_context)), None)


def drop_default(tree: ast.FunctionDef, name: str) -> None:
    """For a parameter that is not None: takes out the body of `if name is None`."""
    first = _first_use(tree, name)
    if isinstance(first, ast.If) and ast.unparse(first.test) == f"{name} is None":
        first.test, first.body = ast.Constant(False), []


def drop_empty_default(tree: ast.FunctionDef, name: str) -> bool:
    """For a parameter that is None: takes out `name = name or {}`, or any other way to say it."""
    if (first := _first_use(tree, name)) is None or syntax.names_in(tree, ast.Store).count(
        name
    ) != 1:
        return False
    if not {*syntax.names_in(first, ast.expr_context)} <= {name, "dict"}:
        return False
    variables = {name: None}
    with contextlib.suppress(Exception):
        exec(compile(ast.Module([first], []), "", "exec"), variables)
    if is_empty := variables[name] == {}:
        tree.body.remove(first)
    return is_empty
