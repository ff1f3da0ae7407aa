"""The files of a run."""

import contextlib
import itertools
import json
import re
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pyacrl.checkpoint.location import BEST, LATEST, checkpoint_at

CONFIG, VERSIONS, METRICS, SCORE = "config.toml", "versions.json", "metrics.csv", "score.json"
TENSORBOARD = "tensorboard"


def chosen_checkpoint(run: Path, best: bool) -> Path:
    if best and run.is_file():
        raise ValueError(f"--best picks from a run folder, and {run} is a file")
    (path := checkpoint_at(run, BEST if best else LATEST)).stat()
    return path


def require_unused(folder: Path, advice: str = "add --resume") -> None:
    if (folder / CONFIG).exists():
        raise FileExistsError(f"{folder} holds a run already: {advice}, or choose another")
    if folder.exists() and any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty: choose another folder")


def require_resumable(folder: Path) -> None:
    """A run saves before it logs, so results without a checkpoint mean that it was taken away."""
    if not (folder / CONFIG).is_file():
        raise FileNotFoundError(f"there is no run to resume in {folder}")
    for run in _runs(folder):
        if not (run / LATEST).exists() and _has_results(run):
            anew = shlex.join(["pyacrl", "train", "--config", str(folder / CONFIG)])
            raise FileNotFoundError(
                f"{run} has results but no {LATEST}: put it back, or start a new run with {anew}"
            )


def read_starts(folder: Path) -> list[dict[str, Any]]:
    """One entry for each time that the run was started."""
    with contextlib.suppress(OSError, ValueError, TypeError):  # absent or corrupt
        return [dict(entry) for entry in json.loads((folder / VERSIONS).read_bytes())]
    return []


@contextlib.contextmanager
def named(folder: Path | None, title: str) -> Iterator[Path]:
    """`folder`, or else the next free number under runs/, which is free again if it stays empty."""
    if folder is not None:
        yield folder
        return
    stem = re.sub(r"[^\w-]+", "-", title).strip("-")
    for number in itertools.count(1):
        try:
            (folder := Path("runs", f"{stem}-{number}")).mkdir(parents=True)
            break
        except FileExistsError as error:
            if error.filename != str(folder):
                raise
    assert folder is not None
    try:
        yield folder
    finally:
        with contextlib.suppress(OSError):
            folder.rmdir()


@contextlib.contextmanager
def claim(folder: Path | None, title: str, config: bytes) -> Iterator[Path]:
    with named(folder, title) as path, taken(path, config):
        yield path


@contextlib.contextmanager
def taken(folder: Path, config: bytes) -> Iterator[None]:
    """For a new run. If that fails with nothing to keep, the folder is free again."""
    require_unused(folder)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with (folder / CONFIG).open("xb") as file:  # of two runs that start at once, one fails here
            file.write(config)
        yield
    except FileExistsError:
        raise
    except Exception:
        if not any(map(_has_results, _runs(folder))):
            for run in _runs(folder):
                _clear(run, removes_folder=run != folder)
        raise


def seed_runs(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("seed-*") if path.is_dir())


def _runs(folder: Path) -> list[Path]:
    return [*seed_runs(folder), folder]


def _has_results(run: Path) -> bool:
    has_rows = (run / METRICS).is_file() and (run / METRICS).read_bytes().count(b"\n") > 1
    return has_rows or any((run / name).exists() for name in (LATEST, BEST, SCORE))


def _clear(run: Path, removes_folder: bool) -> None:
    shutil.rmtree(run / TENSORBOARD, ignore_errors=True)
    with contextlib.suppress(OSError):  # the error to report is the run's own
        for name in (CONFIG, VERSIONS, METRICS):
            (run / name).unlink(missing_ok=True)
        if removes_folder:
            run.rmdir()
