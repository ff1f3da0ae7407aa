"""Makes a Python exception of what stopped a compiled env."""

import ast
import ctypes
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from pyacrl.envs.compiled.jit import fields
from pyacrl.envs.compiled.jit.states import Array
from pyacrl.envs.compiled.jit.unit import ENV, Raise, Raised, Unit


class _Record(ctypes.Structure):
    """The start of Numba's, which holds an exception's class and arguments."""

    _fields_ = (("pickled", ctypes.c_void_p), ("size", ctypes.c_int32))


def exception(unit: Unit, words: Array, instance: Callable[[], Any]) -> Exception:
    """`words` are the env's state, and `instance` gives the same as a Python env."""
    kind, arguments = RuntimeError, ("the compiled env failed",)
    if address := int(words[fields.FAULT]):
        record = _Record.from_address(address)
        kind, arguments, _ = pickle.loads(ctypes.string_at(record.pickled, record.size))
    mark = int(words[fields.LINE])
    if issubclass(kind, Raised):
        error = _users_own(unit.raises[mark], words, instance())
    else:  # an argument that was worked out as it ran is not in the record
        texts = [each for each in arguments or () if isinstance(each, str)]
        error = kind(*texts or ["an operand's shape or value does not fit"])
    if line := unit.lines[mark]:
        error.add_note(f"  {line}")
    return error


def _users_own(raised: Raise, words: Array, env: Any) -> Exception:
    namespace = {name: env if value is ENV else value for name, value in raised.namespace.items()}
    notes = words[fields.NOTES : fields.HEADER].reshape(-1, 2)
    namespace |= {name: f"<{name}>" for name in raised.noted}
    for name, (index, bits) in zip(raised.noted, notes, strict=False):
        if index >= 0:
            namespace[name] = fields.NOTE_TYPES[index](bits.view(np.float64))

    def evaluate(node: ast.expr) -> Any:
        return eval(ast.unparse(node), namespace)

    node = raised.expression
    try:
        error = evaluate(node)
    except Exception:  # the message needs more than was kept
        if not isinstance(node, ast.Call):
            return RuntimeError(ast.unparse(node))
        kind = evaluate(node.func)
        error = kind.__new__(kind, ", ".join(map(ast.unparse, node.args)))
    made: Exception = error() if isinstance(error, type) else error
    return made
