"""A run's metrics, as CSV and for TensorBoard."""

import csv
import fcntl
import math
from pathlib import Path
from typing import TYPE_CHECKING

from pyacrl import checks, extras
from pyacrl.runs.folder import METRICS, TENSORBOARD

if TYPE_CHECKING:
    from pyacrl.training.metrics import Metrics


class Log:
    """Holds the folder's lock while it is open."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._board, self._unwritten = folder, None, b""
        self._file = (folder / METRICS).open("a+b", buffering=0)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise RuntimeError(f"another process is training in {folder}") from None
        except OSError:  # some network file systems have no locks
            pass

    def start(self, names: tuple[str, ...], steps: int, tensorboard: bool) -> None:
        """Drops rows past `steps`: a killed run logged them, and they are about to be rerun."""
        self._file.seek(0)
        header, *rows = self._file.read().splitlines(keepends=True) or [b""]
        if not header.endswith(b"\n"):
            self._file.truncate(0)
            self._unwritten = header = ",".join(names).encode() + b"\n"
            self.flush()
        self._names = header.decode("utf-8-sig").strip().split(",")  # an older run may have fewer
        if self._names[0] != "steps":
            raise ValueError(f"{self._file.name} must start with the column steps")
        while rows and (not rows[-1].endswith(b"\n") or float(rows[-1].split(b",")[0]) > steps):
            rows.pop()
        self._file.truncate(len(header) + sum(map(len, rows)))
        self.steps = int(float(rows[-1].split(b",")[0])) if rows else 0
        if tensorboard:
            writer = extras.require("torch.utils.tensorboard", "tensorboard").SummaryWriter
            self._board = writer(self._folder / TENSORBOARD, purge_step=steps + 1)

    def write(self, metrics: "Metrics") -> None:
        """The row reaches the file at the next `flush`."""
        known = {name: value for name, value in metrics._asdict().items() if not math.isnan(value)}
        cells = (known.get(name, "") for name in self._names)
        row = ",".join(f"{x:.7g}" if type(x) is float else str(x) for x in cells)
        self._unwritten += f"{row}\n".encode()
        self.steps = known.pop("steps")
        if self._board is not None:
            for name, value in known.items():
                self._board.add_scalar(name, value, self.steps)

    def flush(self) -> None:
        while self._unwritten:  # a disk that is filling up takes a part, and then raises
            self._unwritten = self._unwritten[self._file.write(self._unwritten) :]

    def close(self) -> None:
        with self._file:
            self.flush()
        if self._board is not None:
            self._board.close()


def read_curve(folder: Path, metric: str) -> list[tuple[float, float]]:
    """Steps and values, where there is a value."""
    path = folder / METRICS
    lines = path.read_text("utf-8-sig").splitlines(keepends=True)
    rows = csv.DictReader(line for line in lines if line.endswith("\n"))  # it may be running
    if rows.fieldnames is None:
        return []
    checks.choice("metric", metric, rows.fieldnames)
    try:
        return [(float(row["steps"]), float(row[metric])) for row in rows if row[metric]]
    except (KeyError, ValueError):
        raise ValueError(f"line {rows.line_num} of {path} has no number for {metric}") from None
