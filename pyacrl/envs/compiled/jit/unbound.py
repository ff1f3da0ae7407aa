"""Guards reads of variables that may not be set yet, which Numba would take as zero."""

import ast

from pyacrl.envs.compiled.jit import syntax
from pyacrl.envs.compiled.jit.scope import Scope


def guarded(scope: Scope, body: list[ast.stmt], parameters: list[str]) -> list[ast.stmt]:
    doubtful: dict[int, str] = {}
    _follow(body, set(parameters), doubtful)
    doubtful = {node: name for node, name in doubtful.items() if name in scope.variables}
    names = sorted(set(doubtful.values()))

    class Guard(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            if id(node) not in doubtful:
                return node
            guard = scope.use("bound", node.id, syntax.load(_flag(node.id)), node)
            syntax.put_on_line(guard, node.lineno)
            return guard

        def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
            self.generic_visit(node)
            flags = [_set(name, True) for name in syntax.names_in(node, ast.Store) if name in names]
            return [node, *flags]

    guarded_body: list[ast.stmt] = Guard().visit(ast.Module(body, [])).body
    return [*(_set(name, False) for name in names), *guarded_body]


def _flag(name: str) -> str:
    return f"_has_{name}"


def _set(name: str, value: bool) -> ast.stmt:
    return syntax.assign(_flag(name), ast.Constant(value))


def _follow(body: list[ast.stmt], bound: set[str], doubtful: dict[int, str]) -> set[str]:
    """Gives what is surely set after `body`."""
    for statement in body:
        head = getattr(statement, "test", getattr(statement, "iter", statement))
        for node in ast.walk(head):
            if (
                isinstance(node, ast.Name)
                and isinstance(node.ctx, ast.Load)
                and node.id not in bound
            ):
                doubtful[id(node)] = node.id
        if isinstance(statement, ast.If):
            branches = [
                (each, _follow(each, bound, doubtful))
                for each in (statement.body, statement.orelse)
            ]
            going_on = [names for branch, names in branches if not syntax.ends(branch)]
            bound = set.intersection(*going_on) if going_on else bound
        elif isinstance(statement, ast.For | ast.While):
            target = syntax.names_in(getattr(statement, "target", ast.Pass()), ast.Store)
            _follow(statement.body, bound | {*target}, doubtful)
            _follow(statement.orelse, bound, doubtful)
        else:
            bound = bound | {*syntax.names_in(statement, ast.Store)}
    return bound
