"""Tells a process that cannot go on from one that is slow. How long it has taken is no guide."""

import platform
from pathlib import Path

_FUTEX = {"x86_64": "202", "aarch64": "98"}.get(platform.machine())
_PRIVATE_WAITS, _CLOCK_FLAG = (0x80, 0x89), 0x100  # which no other process can end


def standstill(pid: int) -> tuple[str, list[str]] | None:
    """Why it stands still, and its threads' counts of context switches. None if it may go on.

    It is stuck if this stays the same. Sleeping, computing and waiting for a socket, a file or
    another process all give None, as does a system that does not tell.
    """
    try:
        threads = {int(each.name): each for each in Path(f"/proc/{pid}/task").iterdir()}
        if "\nState:\tT" in (threads[pid] / "status").read_text():
            return "it was stopped by a signal", [_switches(threads[pid])]
        locked = [each for each in threads.values() if _awaits_lock(each)]
        if threads[pid] in locked and len(locked) >= len(threads) - 1:  # one watches the parent
            return "it waits for a lock that none of its threads can free", [
                *map(_switches, locked)
            ]
    except (OSError, KeyError):
        pass
    return None


def _awaits_lock(thread: Path) -> bool:
    number, *arguments = (thread / "syscall").read_text().split()
    if number != _FUTEX:
        return False
    operation, timeout = int(arguments[1], 16), int(arguments[3], 16)
    return operation & ~_CLOCK_FLAG in _PRIVATE_WAITS and not timeout


def _switches(thread: Path) -> str:
    return (thread / "status").read_text().partition("voluntary_ctxt_switches")[2]
