"""How an env that cannot be compiled is reported."""

import contextlib
import inspect
import linecache
import re
from collections.abc import Iterator
from typing import Any, NamedTuple


class Line(NamedTuple):
    """Of the user's code."""

    file: str
    number: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.number).strip()
        return f'File "{self.file}", line {self.number}\n    {text}'


class CompileError(ValueError):
    """The env cannot be compiled so that it plays as it does in Python."""

    reason: str
    line: Line | None


def refusal(reason: str, line: Line | None = None) -> CompileError:
    where = f"\n  {line}" if line else ""
    error = CompileError(
        f"cannot compile the env: {reason}{where}\n"
        "Without vectorization_mode='jit' it runs as it is, in Python."
    )
    error.reason, error.line = reason, line
    return error


def line_of(definition: Any) -> Line | None:
    """Where a class or a function begins."""
    with contextlib.suppress(OSError, TypeError):
        return Line(inspect.getfile(definition), inspect.getsourcelines(definition)[1])
    return None


@contextlib.contextmanager
def placing_refusals(kind: type[Any]) -> Iterator[None]:
    """One that no statement is to blame for points at the method that it names, or at the class."""
    try:
        yield
    except CompileError as error:
        if error.line:
            raise
        named = re.match(r"reset|step|action_masks", error.reason)
        line = line_of(getattr(kind, named[0]) if named else kind) or line_of(kind.step)
        raise refusal(error.reason, line) from None
