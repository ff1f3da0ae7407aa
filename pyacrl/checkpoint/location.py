"""Finds the checkpoint that a path means."""

from pathlib import Path

from pyacrl.files import PathLike

LATEST, BEST = "latest.safetensors", "best.safetensors"


def checkpoint_at(path: PathLike, name: str = LATEST) -> Path:
    """A file as it is, or a run folder's checkpoint."""
    path = Path(path)
    if not path.is_dir():
        return path
    if not (path / name).exists():
        inside = min(path.glob(f"*/{name}"), default=None)
        hint = f"; name one run in it, such as {inside.parent}" if inside else ""
        raise FileNotFoundError(f"{path} holds no {name}{hint}")
    return path / name
