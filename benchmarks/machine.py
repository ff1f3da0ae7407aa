"""Facts about the machine and the running interpreter."""

import ctypes
import gc
import os
import platform
import subprocess
import time
from importlib import metadata
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = ("pyacrl", "torch", "numpy", "gymnasium")


def _proc_field(path: str, name: str) -> str | None:
    lines = Path(path).read_text().splitlines() if Path(path).exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), None)


def cpu_name() -> str:
    """With its family and model, since a virtual machine's name may say no more than "AMD EPYC"."""
    name, family, model = (
        _proc_field("/proc/cpuinfo", field) for field in ("model name", "cpu family", "model\t")
    )
    name = name or platform.processor() or platform.machine()
    return f"{name} (family {family}, model {model})" if family else name


def core_count() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _bytes(path: str, name: str) -> int:
    return int((_proc_field(path, name) or "0").split()[0]) * 1024


def peak_memory() -> int:
    """This process's peak resident bytes, and what its children now hold for themselves alone."""
    lists = Path("/proc/self/task").glob("*/children")
    children = (child for each in lists for child in each.read_text().split())
    theirs = sum(_bytes(f"/proc/{child}/smaps_rollup", "Private_Dirty") for child in children)
    return _bytes("/proc/self/status", "VmHWM") + theirs


def forget_peak_memory() -> None:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def _installed(package: str) -> bool:
    return any(metadata.distributions(name=package))


def versions(*packages: str) -> dict[str, str]:
    """The versions of those packages that are installed."""
    return {name: metadata.version(name) for name in packages if _installed(name)}


def commit() -> str:
    """With a "+" if the library's source differs from it."""

    def git(*words: str) -> str:
        return subprocess.check_output(["git", *words], cwd=ROOT, text=True, stderr=subprocess.PIPE)

    try:
        changes = git("status", "--porcelain", "pyacrl", "csrc")
        return git("rev-parse", "--short", "HEAD").strip() + "+" * bool(changes)
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def facts(*packages: str) -> dict[str, Any]:
    return {
        "date": time.strftime("%Y-%m-%d", time.gmtime()),
        "commit": commit(),
        "cpu": cpu_name(),
        "cores": core_count(),
        "versions": {"Python": platform.python_version()} | versions(*PACKAGES, *packages),
    }
