"""How many cores and how much memory this process may use, and how many ranks it runs beside."""

import functools
import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path, PurePath

import numpy as np

from pyacrl import checks

MAX_THREADS = 256
_LOCAL_RANKS = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)  # torchrun's, on this machine
_PROC = Path("/proc/self")


def usable_cores() -> int:
    """Those in the process's affinity mask, or as many as its container's quota keeps busy."""
    mask = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(mask, quotas()[0]))


def thread_count(threads: int | None) -> int:
    """The setting, or this rank's share of the usable cores."""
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


def resident_memory() -> int:
    """The most bytes that this process has held so far."""
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def host_memory() -> int:
    """Bytes of physical memory, or the container's limit if that is lower."""
    return int(min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), quotas()[1]))


@functools.cache
def quotas() -> tuple[float, float]:
    """The lowest limits on cores and on bytes in this process's cgroups and in those above them."""
    cores, memory = [math.inf], [math.inf]
    for folder in _cgroups("cpu"):
        words = _read(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us").split()
        if len(words) == 2 and words[0].isdigit():  # no limit is "max", or -1
            cores.append(int(words[0]) / int(words[1]))
    for folder in _cgroups("memory"):
        # In version 1, only this figure shows the limits above a container's own cgroup.
        inherited = _read(folder, "memory.stat").partition("hierarchical_memory_limit")[2]
        words = _read(folder, "memory.max", "memory.limit_in_bytes").split() + inherited.split()[:1]
        memory += (int(word) for word in words if word.isdigit())
    return min(cores), min(memory)


def _cgroups(controller: str) -> Iterator[Path]:
    memberships = [line.split(":", 2) for line in _read(_PROC, "cgroup").splitlines()]
    paths = {name: PurePath(path) for _, names, path in memberships for name in names.split(",")}
    for line in _read(_PROC, "mountinfo").splitlines():
        _, _, _, root, mount, *_, options = line.split(" ")
        is_v1 = " - cgroup " in line and controller in options.split(",")
        path = paths.get(controller if is_v1 else "")
        if path is not None and (is_v1 or " - cgroup2 " in line):
            inside = path.relative_to(root) if path.is_relative_to(root) else PurePath()
            yield from (Path(mount, each) for each in (inside, *inside.parents))


def _read(folder: Path, *names: str) -> str:
    """The text of those that exist."""
    paths = [folder / name for name in names]
    return "".join(path.read_text(errors="replace") for path in paths if os.access(path, os.R_OK))
