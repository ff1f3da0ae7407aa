"""Writes that leave a file either as it was or whole."""

import contextlib
import errno
import os
import secrets
import shutil
import stat
from pathlib import Path

PathLike = str | os.PathLike[str]


def write_atomically(path: PathLike, data: bytes) -> None:
    """Makes any missing folders, and keeps the owner and the mode of a file that it replaces.

    A kill may leave a hidden `.partial` file beside `path`.
    """
    target = Path(os.path.realpath(path))  # a link keeps pointing at the file
    partial = target.parent / f".{secrets.token_hex(8)}.partial"
    try:
        old = os.stat(path) if os.path.exists(path) else None
        if old and not stat.S_ISREG(old.st_mode):
            raise OSError(errno.EISDIR if target.is_dir() else errno.EINVAL, "Not a regular file")
        target.parent.mkdir(parents=True, exist_ok=True)
        mode = old.st_mode & stat.S_IRWXU if old else 0o666
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            if old:
                _copy_access(target, old, partial)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # or a power cut could keep the new name and lose the data
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _copy_access(source: Path, old: os.stat_result, copy: Path) -> None:
    """As far as this user and this file system allow. What fails leaves the copy less open."""
    with contextlib.suppress(OSError):
        os.chown(copy, old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
    with contextlib.suppress(OSError):
        if copy.stat().st_gid == old.st_gid:
            shutil.copystat(source, copy)  # with any access control list
            os.utime(copy)
        else:  # the group's rights would go to another group
            copy.chmod(old.st_mode & (stat.S_IRWXU | stat.S_IRWXO))
