"""A run's options and settings as TOML."""

import json
from collections.abc import Mapping
from typing import Any


def as_toml(values: Mapping[str, Any]) -> bytes:
    return "".join(f"{name} = {_spelt(value)}\n" for name, value in values.items()).encode()


def _spelt(value: Any) -> str:
    """For single values JSON's spelling is TOML's too, except that TOML has no null."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_spelt(str(k))} = {_spelt(v)}' for k, v in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_spelt, value))}]"
    return json.dumps("None" if value is None else value, ensure_ascii=False)
