"""Finds envs that were compiled elsewhere and installed as packages of their own."""

import functools
import importlib.metadata
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pyacrl import native
from pyacrl.envs.native.kinds import CompiledType, EnvType
from pyacrl.envs.native.library import load_library

GROUP = "pyacrl.envs"  # each entry point is `<env id> = <package>`


def plugins() -> dict[str, Callable[[], EnvType]]:
    points = importlib.metadata.entry_points(group=GROUP)
    return {each.name: functools.partial(_plugin, each.name, each.value) for each in points}


def cmake_dir() -> Path:
    """Where `find_package(pyacrl)` must look: in the installed package, or else in a checkout."""
    places = [Path(folder).with_name("cmake") for folder in native.__path__]
    places.append(Path(__file__).parents[3] / "csrc" / "cmake")
    return next(place for place in places if place.is_dir())


def _plugin(env_id: str, package: str) -> EnvType:
    kind: EnvType
    if library := _find(package, ["host"]):
        kind = load_library(library)
    else:
        load = functools.partial(_load, package)
        kind = CompiledType(load=load, has_counterpart=False, **load(native.cpu()).describe())
    if kind.id != env_id:
        raise ImportError(f"{package} lists the env {env_id!r}, but describes {kind.id!r}")
    return kind


def _find(package: str, names: list[str]) -> str | None:
    spec = importlib.util.find_spec(package)
    folders = (spec and spec.submodule_search_locations) or ()
    paths = (Path(folder, f"{name}.so") for name in names for folder in folders)
    return next((str(path) for path in paths if path.is_file()), None)


def _load(package: str, backend: native.Backend) -> Any:
    name = backend.__name__.rpartition("._")[2]
    # Any host library that this processor runs can serve any host back end.
    if library := _find(package, [name] if name == "cuda" else [name, *native.instruction_sets()]):
        return backend.EnvType.from_library(library)
    advice = " with nvcc on the PATH" if name == "cuda" else ""
    raise ImportError(f"{package} has no library for {name}: install it again{advice}")
