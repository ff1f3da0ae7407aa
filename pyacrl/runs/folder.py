"""The files of a run."""

from pathlib import Path

from pyacrl.files import PathLike

LATEST, BEST = "latest.safetensors", "best.safetensors"


def checkpoint_at(path: PathLike) -> Path:
    """A file as it is, or a run folder's latest checkpoint."""
    return Path(path, LATEST) if Path(path).is_dir() else Path(path)
