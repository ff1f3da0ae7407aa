"""Finds envs that were compiled elsewhere and installed as packages of their own."""

import functools
import importlib.metadata
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pyacrl import native
from pyacrl.envs.native.kinds import CompiledType

GROUP = "pyacrl.envs"  # each entry point is `<env id> = <package>`


def plugins() -> dict[str, Callable[[], CompiledType]]:
    points = importlib.metadata.entry_points(group=GROUP)
    return {each.name: functools.partial(_plugin, each.name, each.value) for each in points}


def cmake_dir() -> Path:
    """Where `find_package(pyacrl)` must look: in the installed package, or else in a checkout."""
    places = [Path(folder).with_name("cmake") for folder in native.__path__]
    places.append(Path(__file__).parents[3] / "csrc" / "cmake")
    return next(place for place in places if place.is_dir())


def _plugin(env_id: str, package: str) -> CompiledType:
    load = functools.partial(_load, package)
    fields = load(native.cpu()).describe()
    if fields["id"] != env_id:
        raise ImportError(f"{package} lists the env {env_id!r}, but describes {fields['id']!r}")
    return CompiledType(load=load, has_counterpart=False, **fields)


def _load(package: str, backend: native.Backend) -> Any:
    spec = importlib.util.find_spec(package)
    name = backend.__name__.rpartition("._")[2]
    # Any host library that this processor runs can serve any host back end.
    for each in [name] if name == "cuda" else [name, *native.instruction_sets()]:
        for folder in (spec and spec.submodule_search_locations) or ():
            if (library := Path(folder, f"{each}.so")).is_file():
                return backend.EnvType.from_library(str(library))
    advice = " with nvcc on the PATH" if name == "cuda" else ""
    raise ImportError(f"{package} has no library for {name}: install it again{advice}")
