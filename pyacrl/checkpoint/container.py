"""A tree of JSON values and arrays as one safetensors file, with a version and a checksum."""

import contextlib
import hashlib
import io
import json
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors.torch
import torch

from pyacrl.files import PathLike

FORMAT = 1

Tree = dict[str, Any]

_BLANK = "0" * 64  # stands where the checksum will be, while that is computed
_ARRAY = "$array"
_LONGEST_HEADER = 100_000_000  # as in safetensors


def encode(tree: Tree) -> bytes:
    """Each array is stored under its path in the tree, and the JSON refers to it by that name."""
    tensors: dict[str, torch.Tensor] = {}

    def hoist(node: Any, path: str) -> Any:
        if isinstance(node, dict):
            return {key: hoist(each, f"{path}/{key}") for key, each in node.items()}
        if isinstance(node, list | tuple):
            return [hoist(each, f"{path}/{i}") for i, each in enumerate(node)]
        if isinstance(node, np.ndarray):
            node = torch.from_numpy(node.copy())
        elif isinstance(node, torch.Tensor):  # a copy, since tied weights share their memory
            node = node.detach().to("cpu", copy=True).contiguous()
        else:
            return node
        tensors[path[1:]] = node
        return {_ARRAY: path[1:]}

    description = json.dumps({"format": FORMAT} | hoist(tree, ""), allow_nan=False)
    blank = safetensors.torch.save(tensors, {"pyacrl": description, "sha256": _BLANK})
    return _swap_checksum(blank, _BLANK, hashlib.sha256(blank).hexdigest())


def read(path: PathLike) -> Tree:
    """Arrays come back as tensors on the CPU."""
    with Path(path).open("rb") as file:
        return decode(_read_header(file, path)[0] + file.read(), path)


def decode(data: bytes, path: PathLike) -> Tree:
    """`path` names the data in errors."""
    _, description, digest = _read_header(io.BytesIO(data), path)
    if hashlib.sha256(_swap_checksum(data, digest, _BLANK)).hexdigest() != digest:
        raise ValueError(f"{path} is cut or corrupt: its checksum does not match")
    if (found := json.loads(description)["format"]) > FORMAT:
        raise ValueError(
            f"{path} has format {found}, and this pyacrl reads up to {FORMAT}: upgrade pyacrl"
        )
    with torch.device("cpu"):  # empty ones would go to the default device
        tensors = safetensors.torch.load(data)

    def attach(node: Tree) -> Any:
        return tensors[node[_ARRAY]] if _ARRAY in node else node

    tree: Tree = json.loads(description, object_hook=attach)
    return tree


def checksum(path: Path) -> str | None:
    """As the file states it, which tells it from any other. None if it is no checkpoint."""
    with contextlib.suppress(OSError, ValueError):
        if path.is_file():  # a pipe can be read only once
            with path.open("rb") as file:
                return _read_header(file, path)[2]
    return None


def _read_header(file: BinaryIO, path: PathLike) -> tuple[bytes, str, str]:
    """It alone tells a file that is something else, however large."""
    try:
        length = int.from_bytes(start := file.read(8), "little")
        header = file.read(length) if length <= _LONGEST_HEADER else b""
        metadata = json.loads(header)["__metadata__"]
        return start + header, metadata["pyacrl"], str(metadata["sha256"])
    except (ValueError, LookupError, TypeError, RecursionError):
        raise ValueError(f"{path} is not a pyacrl checkpoint, or it is cut or corrupt") from None


def _swap_checksum(data: bytes, old: str, new: str) -> bytes:
    return data.replace(f'"sha256":"{old}"'.encode(), f'"sha256":"{new}"'.encode(), 1)
