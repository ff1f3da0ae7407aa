"""Translates the statements of one function."""

import ast
from typing import Any

from pyacrl.envs.compiled.jit import syntax
from pyacrl.envs.compiled.jit.expressions import Expressions, text_of
from pyacrl.envs.compiled.jit.fields import MOST_NOTES
from pyacrl.envs.compiled.jit.refusal import Line
from pyacrl.envs.compiled.jit.scope import Scope, is_data
from pyacrl.envs.compiled.jit.syntax import Known, Local
from pyacrl.envs.compiled.jit.unit import ENV, SEED, Raise, Raised

Body = list[ast.stmt]

_ON_SELF = "keep what changes in attributes of self"
_INSTEAD = {
    "Global": f"the envs would share a global: {_ON_SELF}",
    "Nonlocal": f"the envs would share it: {_ON_SELF}",
    "Try": "test for the case with `if`",
    "Import": "import at the top of the file",
    "ImportFrom": "import at the top of the file",
    "Match": "match plain values only, or use if and elif",
}


class Statements(ast.NodeVisitor):
    def __init__(self, scope: Scope, body: Body) -> None:
        self.scope, self.expressions, self._body = scope, Expressions(scope), body
        self._assigned = syntax.names_in(ast.Module(body, []), ast.Store)

    def block(self, statements: Body) -> Body:
        scope, done = self.scope, Body()
        for statement in statements:
            scope.line = Line(scope.file, statement.lineno)
            scope.mark = mark = len(scope.unit.lines)
            scope.unit.lines.append(scope.line)
            translated: Body = self.visit(statement)
            if translated:
                note = scope.on_state("mark", None, Known(mark), Known(None))
                translated = [ast.Expr(note), *translated]
            for each in translated:
                syntax.put_on_line(each, mark, keeps_own=True)
            done += translated
            if syntax.ends(done):
                break
        return done

    def generic_visit(self, node: ast.AST) -> Any:
        advice = _INSTEAD.get(type(node).__name__, "use assignments, if, for and while")
        self.scope.refuse(f"this statement does not compile: {advice}")

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Body:
        signature = node.args
        has_extras = signature.vararg or signature.kwarg or signature.kwonlyargs
        is_plain = not (has_extras or signature.defaults or node.decorator_list)
        if not (is_plain and self._assigned.count(node.name) == 1 and node in self._body):
            self.scope.refuse(
                "an inner function must be defined once, outside any branch, with no defaults or "
                "decorators: make it a method"
            )
        self.scope.variables.remove(node.name)
        self.scope.namespace[node.name] = Local(node, self.scope)
        return []

    def visit_Pass(self, node: ast.Pass) -> Body:
        return []

    def visit_Break(self, node: ast.Break | ast.Continue) -> Body:
        return [type(node)()]

    visit_Continue = visit_Break

    def visit_Return(self, node: ast.Return) -> Body:
        return [ast.Return(node.value and self.expressions.value(node.value))]

    def visit_Expr(self, node: ast.Expr) -> Body:
        call = node.value
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute):
            owner = call.func.value
            if call.func.attr == "update" and isinstance(owner, ast.Name):
                return self._update(owner, call)
        value = self.expressions.visit(node.value)
        return [] if isinstance(value, Known) else [ast.Expr(value)]

    def _update(self, owner: ast.Name, call: ast.Call) -> Body:
        keys: list[Any] = [each.arg and ast.Constant(each.arg) for each in call.keywords]
        values = [each.value for each in call.keywords]
        for each in call.args:
            is_written = isinstance(each, ast.Dict)
            keys = [*(each.keys if is_written else [None]), *keys]  # type: ignore[attr-defined]
            values = [*(each.values if is_written else [each]), *values]  # type: ignore[attr-defined]
        merged = self.expressions.visit(ast.Dict([None, *keys], [owner, *values]))
        return [syntax.assign(self._sole_name(owner), merged)]

    def visit_If(self, node: ast.If) -> Body:
        test = self.expressions.test(node.test)
        if isinstance(test, Known) and test.value is not SEED:
            return self.block(node.body if test.value else node.orelse)
        test = self.scope.value(test)
        return [ast.If(test, self.block(node.body) or [ast.Pass()], self.block(node.orelse))]

    def visit_While(self, node: ast.While) -> Body:
        test = self.expressions.value(node.test)
        return [ast.While(test, self.block(node.body) or [ast.Pass()], self.block(node.orelse))]

    def visit_For(self, node: ast.For) -> Body:
        members = self.scope.value(self.expressions.sequence(self.expressions.visit(node.iter)))
        each = self._temporary()
        body = [*self._assign(node.target, syntax.load(each))]
        for statement in body:
            syntax.put_on_line(statement, self.scope.mark)
        body += self.block(node.body)
        return [ast.For(ast.Name(each, ast.Store()), members, body, self.block(node.orelse))]

    def visit_Assert(self, node: ast.Assert) -> Body:
        test = self.expressions.visit(node.test)
        if isinstance(test, Known) and test.value:
            return []
        error = syntax.call("AssertionError", *filter(None, [node.msg]))
        return [ast.If(ast.UnaryOp(ast.Not(), self.scope.value(test)), self._raise(error), [])]

    def visit_Raise(self, node: ast.Raise) -> Body:
        return self._raise(node.exc or syntax.call("RuntimeError"))

    def _raise(self, error: ast.expr) -> Body:
        scope = self.scope
        read = dict.fromkeys(syntax.names_in(error, ast.Load))
        noted = [name for name in read if name in scope.variables]
        namespace = {name: scope.namespace[name] for name in read if name in scope.namespace}
        scope.unit.raises[scope.mark] = Raise(error, namespace, noted)
        notes = [
            ast.Expr(scope.on_state("note", slot, syntax.load(name)))
            for slot, name in enumerate(noted[:MOST_NOTES])
        ]
        return [*notes, ast.Raise(syntax.load(scope.helper("constant", Raised)))]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Body:
        return self.visit_Assign(ast.Assign([node.target], node.value)) if node.value else []

    def visit_Assign(self, node: ast.Assign) -> Body:
        first, *others = node.targets
        if isinstance(first, ast.Attribute) and not others and ast.unparse(node.value) == "[]":
            return self._assign(first, self.scope.use("empty_list", first.attr))  # of its type
        value = self.expressions.visit(node.value)
        if isinstance(value, Known) and type(value.value) is tuple and isinstance(first, ast.Tuple):
            value = ast.Tuple([self.scope.value(Known(each)) for each in value.value], ast.Load())
        is_object = isinstance(value, Known) and not is_data(value.value)
        if (
            is_object
            and isinstance(first, ast.Name)
            and not others
            and self._is_set_once(first, node)
        ):
            self.scope.variables.remove(first.id)  # as in `config = self.config`
            self.scope.namespace[first.id] = value.value
            return []
        if isinstance(first, ast.Tuple) and not others:
            self.scope.takes_elements(value)
        self._note_aliases(first, value)
        held = self._temporary()
        done: Body = [syntax.assign(held, self.scope.value(value))]
        return done + [each for to in node.targets for each in self._assign(to, syntax.load(held))]

    def _note_aliases(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            for pair in zip(target.elts, value.elts, strict=False):
                self._note_aliases(*pair)
        elif isinstance(target, ast.Name) and self._assigned.count(target.id) == 1:
            role, attribute = self.scope.role_of(value)
            self.scope.aliases |= {target.id: attribute} if role == "read" else {}

    def _is_set_once(self, name: ast.Name, node: ast.Assign) -> bool:
        return self._assigned.count(name.id) == 1 and node in self._body

    def _assign(self, target: ast.expr, value: ast.expr) -> Body:
        scope, expressions = self.scope, self.expressions
        if isinstance(target, ast.Name):
            return [syntax.assign(target.id, value)]
        if isinstance(target, ast.Tuple | ast.List):
            names = [self._temporary() for _ in target.elts]
            stores: list[ast.expr] = [ast.Name(name, ast.Store()) for name in names]
            done: Body = [ast.Assign([ast.Tuple(stores, ast.Store())], value)]
            for member, name in zip(target.elts, names, strict=True):
                done += self._assign(member, syntax.load(name))
            return done
        if isinstance(target, ast.Attribute):
            owner = expressions.visit(target.value)
            if not (isinstance(owner, Known) and owner.value is ENV):
                scope.refuse(f"this sets an attribute of a class or another object: {_ON_SELF}")
            return [ast.Expr(scope.store(target.attr, value))]
        if not isinstance(target, ast.Subscript):
            scope.refuse("this assignment does not compile: write the names out")
        index = expressions.visit(target.slice)
        if (key := text_of(index)) is not None:
            name = self._sole_name(target.value)
            return [syntax.assign(name, scope.use("put", key, syntax.load(name), value))]
        owner = expressions.writable(expressions.visit(target.value))
        return [ast.Expr(scope.use("store", None, owner, expressions.index(index), value))]

    def _sole_name(self, owner: ast.expr) -> str:
        """A dict is a value here, so a change would not show under a second name for it."""
        name = owner.id if isinstance(owner, ast.Name) else ""
        is_sole = name in self._assigned and name in self.scope.variables
        for node in ast.walk(ast.Module(self._body, [])):
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                is_fresh = isinstance(node.value, ast.Dict | ast.Call)
                stored = syntax.names_in(node, ast.Store)
                is_sole &= name not in stored or (
                    is_fresh and (len(getattr(node, "targets", "x")) == 1)
                )
                held = [
                    node.value,
                    *getattr(node.value, "elts", ()),
                    *getattr(node.value, "values", ()),
                ]
                is_sole &= not any(getattr(each, "id", None) == name for each in held)
        if not is_sole:
            self.scope.refuse(
                "a dict can be changed only in the function that makes it, under its one name: "
                "return a new one, as in {**info, 'key': value}, and keep state in attributes"
            )
        return name

    def visit_AugAssign(self, node: ast.AugAssign) -> Body:
        scope, expressions, target = self.scope, self.expressions, node.target
        if isinstance(node.op, ast.MatMult):
            scope.refuse("@= does not compile: write a = a @ b")
        done = Body()
        if not isinstance(target, ast.Subscript) or text_of(expressions.visit(target.slice)):
            old = expressions.visit(target)
            if scope.role_of(old).role == "read":
                scope.unit.updated.add(scope.role_of(old).argument)
        else:  # the array and the index are worked out once
            owner = self._held(expressions.writable(expressions.visit(target.value)), done)
            index = self._held(expressions.index(expressions.visit(target.slice)), done)
            new = self._updated(node, expressions.item(owner, index), done)
            return [*done, ast.Expr(scope.use("store", None, owner, index, new))]
        new = self._updated(node, old, done)
        return done + self._assign(target, new)

    def _updated(self, node: ast.AugAssign, old: ast.expr, done: Body) -> ast.expr:
        operand = self.expressions.visit(node.value)
        return self._held(self.scope.use("in_place", type(node.op).__name__, old, operand), done)

    def _held(self, node: ast.expr, done: Body) -> ast.expr:
        """The same value in variables, which are set at the end of `done`."""
        if isinstance(node, ast.Tuple):
            return ast.Tuple([self._held(each, done) for each in node.elts], ast.Load())
        if isinstance(node, ast.Slice):
            parts = (node.lower, node.upper, node.step)
            return ast.Slice(*(each and self._held(each, done) for each in parts))
        if isinstance(node, ast.Constant):
            return node
        done.append(syntax.assign(name := self._temporary(), node))
        return syntax.load(name)

    def _temporary(self) -> str:
        self.scope.variables.add(name := f"_held_{self.scope.mark}_{len(self.scope.variables)}")
        return name
