"""Writes that leave a file either as it was or whole."""

import contextlib
import os
import secrets
from pathlib import Path

PathLike = str | os.PathLike[str]


def write_atomically(path: PathLike, data: bytes) -> None:
    """Makes any missing folders. A kill may leave a hidden `.partial` file beside `path`."""
    target = Path(os.path.realpath(path))  # a link keeps pointing at the file
    partial = target.parent / f".{secrets.token_hex(8)}.partial"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # or a power cut could keep the new name and lose the data
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
