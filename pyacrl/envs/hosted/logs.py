"""Keeps the files that envs write to, such as a Monitor's, from envs that are made later.

Calling an env's function again opens the same paths, which would empty them.
"""

import contextlib
import itertools
import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path


def open_logs(pid: int | str = "self") -> set[Path]:
    """The files that a process has open for writing alone. A database is open for reading too."""
    found = set()
    with contextlib.suppress(OSError):  # the process has ended, or this system has no /proc
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):  # it has been closed since
                if not link.lstat().st_mode & stat.S_IRUSR and link.readlink().is_file():
                    found.add(link.readlink())
    return found


@contextlib.contextmanager
def hidden(logs: Iterable[Path]) -> Iterator[None]:
    """Files that are opened at these paths meanwhile lose their names when the old ones return."""
    with contextlib.ExitStack() as undo:
        for log in filter(Path.exists, logs):
            aside = log.with_name(f".{secrets.token_hex(4)}.{log.name}")
            undo.callback(os.replace, log.rename(aside), log)
        yield


def set_aside(logs: Iterable[Path]) -> None:
    """For good: monitor.csv becomes 1.monitor.csv, or the next number that is free."""
    for log in filter(Path.exists, logs):
        names = (log.with_name(f"{number}.{log.name}") for number in itertools.count(1))
        log.rename(next(name for name in names if not name.exists()))
