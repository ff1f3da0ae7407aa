"""Optional dependencies."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(f"this needs {error.name}: pip install 'pyacrl[{extra}]'") from None
