"""How many cores and how much memory this process may use, and how many ranks it runs beside."""

import functools
import os
from pathlib import Path

import numpy as np

from pyacrl import checks

MAX_THREADS = 256
_LOCAL_RANKS = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)  # torchrun's, on this machine
_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_count(threads: int | None) -> int:
    """The setting, or this rank's share of the cores in the process's affinity mask."""
    if threads is None:
        return min(usable_cores() // _LOCAL_RANKS or 1, MAX_THREADS)
    return checks.integer("threads", threads, high=MAX_THREADS)


def launched_ranks() -> int:
    """How many processes torchrun, or a launcher like it, has started for this job."""
    return int(os.environ.get("WORLD_SIZE") or 1) if "RANK" in os.environ else 1


@functools.cache
def reuse_freed_memory() -> None:
    """Keeps glibc from handing each minibatch's activations back, to be faulted in again.

    It holds on to twice the largest block ever freed, counting those of up to 32 MiB.
    """
    np.empty(31 * 2**20, np.uint8)


def host_memory() -> int:
    """Bytes of physical memory, or the container's limit if that is lower."""
    limits = [_CGROUP / "memory.max", _CGROUP / "memory/memory.limit_in_bytes"]
    texts = [path.read_text().strip() for path in limits if os.access(path, os.R_OK)]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(text) for text in texts if text.isdigit())])
