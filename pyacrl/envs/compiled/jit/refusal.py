"""How an env that cannot be compiled is reported."""

import linecache
from typing import NamedTuple


class Line(NamedTuple):
    """Of the user's code."""

    file: str
    number: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.number).strip()
        return f'File "{self.file}", line {self.number}\n    {text}'


class CompileError(ValueError):
    """The env cannot be compiled so that it plays as it does in Python."""


def refusal(reason: str, line: Line | None = None) -> CompileError:
    where = f"\n  {line}" if line else ""
    return CompileError(
        f"cannot compile the env: {reason}{where}\n"
        "Without vectorization_mode='jit' it runs as it is, in Python."
    )
