"""Facts about the machine and the running interpreter."""

import os
import platform
import resource
from importlib import metadata
from pathlib import Path

PACKAGES = ("pyacrl", "torch", "numpy", "gymnasium", "stable-baselines3", "envpool")
JAX_PACKAGES = ("jax", "rejax", "gymnax")


def _proc_field(path: str, name: str) -> str | None:
    lines = Path(path).read_text().splitlines() if Path(path).exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), None)


def cpu_name() -> str:
    return _proc_field("/proc/cpuinfo", "model name") or platform.processor() or platform.machine()


def core_count() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def peak_rss() -> int:
    """In bytes. Linux's getrusage would count the parent's memory from before the exec."""
    if peak := _proc_field("/proc/self/status", "VmHWM"):
        return int(peak.split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _installed(package: str) -> bool:
    return any(metadata.distributions(name=package))


def versions(*packages: str) -> dict[str, str]:
    """The versions of those packages that are installed."""
    return {name: metadata.version(name) for name in packages if _installed(name)}


if __name__ == "__main__":  # how the JAX interpreter is asked for its versions
    for item in versions(*JAX_PACKAGES).items():
        print(*item)
