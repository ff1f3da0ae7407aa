"""Loads the compiled back ends. Each is one extension module with the same interface."""

import functools
import importlib
import importlib.util
import os
import pkgutil
from typing import Any

__path__ = pkgutil.extend_path(__path__, __name__)

Backend = Any  # an extension module


@functools.cache
def is_built(name: str) -> bool:
    return importlib.util.find_spec(f"{__name__}._{name}") is not None


def _load(name: str) -> Backend:
    if not is_built(name):
        raise ImportError(f"pyacrl's {name} module is not built: run `pip install .` in its source")
    return importlib.import_module(f"{__name__}._{name}")


def instruction_sets() -> list[str]:
    """Those that are built and that this processor runs, fastest first."""
    return [name for name in _load("baseline").supported_instruction_sets() if is_built(name)]


@functools.cache
def instruction_set() -> str:
    """The one in use: the fastest, unless PYACRL_ISA names another."""
    choices = instruction_sets() + (["emulated_grid"] if is_built("emulated_grid") else [])
    name = os.environ.get("PYACRL_ISA") or choices[0]
    if name not in choices:
        raise ValueError(f"PYACRL_ISA is {name!r}; this machine offers {', '.join(choices)}")
    return name


@functools.cache
def cpu() -> Backend:
    return _load(instruction_set())


@functools.cache
def cuda() -> Backend:
    if not is_built("cuda"):
        raise RuntimeError("pyacrl was built without CUDA: reinstall it with nvcc 12 or newer")
    return _load("cuda")


def decode_fault(code: float) -> tuple[int, str]:
    """The sample and the cause that a kernel flagged."""
    sample, cause = divmod(int(code), cpu().FAULT_CAUSES)
    return sample, cpu().FAULTS[cause]
