"""The stubs name what the compiled modules hold, with as many arguments and the same keywords."""

import ast
import re
from pathlib import Path

from pyacrl import native


def declared(body):
    for node in body:
        name = getattr(node, "name", None)
        if isinstance(node, ast.AnnAssign | ast.Assign):
            name = (node.target if isinstance(node, ast.AnnAssign) else node.targets[0]).id
        if name and (not name.startswith("_") or name == "__init__"):
            yield name, node


def check(body, compiled):
    stubs = dict(declared(body))
    assert set(stubs) - {"__init__"} == {name for name in vars(compiled) if name[0] != "_"}
    for name, node in stubs.items():
        if isinstance(node, ast.ClassDef):
            check(node.body, getattr(compiled, name))
        elif isinstance(node, ast.FunctionDef):
            signature = getattr(compiled, name).__doc__.partition(" -> ")[0]
            positional, _, keywords = signature.partition(", *, ")
            assert positional.count(": ") == len(node.args.posonlyargs + node.args.args), name
            assert re.findall(r"(\w+): ", keywords) == [x.arg for x in node.args.kwonlyargs], name


def test_the_stub_matches_the_module():
    stub = Path(native.__file__).with_name("_baseline.pyi")
    check(ast.parse(stub.read_text()).body, native.cpu())
