"""The versions that a result depends on."""

import functools
import platform
from importlib import metadata


@functools.cache
def versions() -> dict[str, str]:
    packages = ("pyacrl", "torch", "gymnasium", "numpy")
    return {name: _version(name) for name in packages} | {"python": platform.python_version()}


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
