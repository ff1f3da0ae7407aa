"""The files of a run."""

import itertools
import re
from pathlib import Path

from pyacrl.files import PathLike

CONFIG, VERSIONS, METRICS, SCORE = "config.toml", "versions.json", "metrics.csv", "score.json"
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


def require_unused(folder: Path) -> None:
    if (folder / CONFIG).exists():
        raise FileExistsError(f"{folder} holds a run already: add --resume, or choose another")
    if folder.exists() and any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty: choose another folder")


def claim(folder: Path | None, title: str) -> Path:
    """Takes `folder` for a new run, or else the next free number under runs/."""
    if folder is None:
        stem = re.sub(r"[^\w-]+", "-", title).strip("-")
        for number in itertools.count(1):
            try:
                (folder := Path("runs", f"{stem}-{number}")).mkdir(parents=True)
                break
            except FileExistsError as error:
                if error.filename != str(folder):
                    raise
    assert folder is not None
    require_unused(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG).touch(exist_ok=False)  # of two runs that start at once, one fails here
    return folder
