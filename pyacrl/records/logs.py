"""A run's metrics, as CSV and for TensorBoard."""

import csv
import fcntl
import io
import math
from collections.abc import Iterable, Mapping
from pathlib import Path

from pyacrl import checks, extras
from pyacrl.files import write_atomically
from pyacrl.records.folder import METRICS, TENSORBOARD


class Log:
    """Holds the folder's lock while it is open. A name that is new gets a column of its own."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._board, self._unwritten = folder, None, b""
        self._file = self._locked()
        self.steps = 0  # of the last row

    def start(self, names: Iterable[str], steps: int, tensorboard: bool) -> None:
        """Drops rows past `steps`: a killed run logged them, and they are about to be rerun."""
        self._names = _names_in(self._read()[0])
        if not self._names:
            self._file.truncate(0)
            self._names = [*names]
            self._unwritten = _header(self._names)
        if self._names[0] != "steps":
            raise ValueError(f"{self._file.name} must start with the column steps")
        self._keep_until(steps)
        if tensorboard:
            writer = extras.require("torch.utils.tensorboard", "tensorboard").SummaryWriter
            self._board = writer(self._folder / TENSORBOARD, purge_step=steps + 1)

    def write(self, scalars: Mapping[str, float]) -> None:
        """The row reaches the file at the next `flush`. It replaces any row of the same step."""
        known = {_encodable(name): value for name, value in scalars.items()}
        if (steps := int(known["steps"])) <= self.steps:
            self._keep_until(steps - 1)
        if not known.keys() <= set(self._names):
            self._widen([name for name in known if name not in self._names])
        cells = (known.get(name, "") for name in self._names)
        row = ",".join(f"{x:.7g}" if type(x) is float else str(x) for x in cells)
        self._unwritten += f"{row}\n".encode()
        self.steps = steps
        if self._board is not None:
            for name in known.keys() - {"steps"}:
                self._board.add_scalar(name, known[name], steps)

    def flush(self) -> None:
        while self._unwritten:  # a disk that is filling up takes a part, and then raises
            self._unwritten = self._unwritten[self._file.write(self._unwritten) :]

    def close(self) -> None:
        with self._file:
            self.flush()
        if self._board is not None:
            self._board.close()

    def _locked(self) -> io.FileIO:
        file = (self._folder / METRICS).open("a+b", buffering=0)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise RuntimeError(f"another process is training in {self._folder}") from None
        except OSError:  # some network file systems have no locks
            pass
        return file

    def _read(self) -> tuple[bytes, list[bytes]]:
        self.flush()
        self._file.seek(0)
        return _split(self._file.read())

    def _keep_until(self, steps: int) -> None:
        header, rows = self._read()
        while rows and _steps_of(rows[-1]) > steps:
            rows.pop()
        self._file.truncate(len(header) + sum(map(len, rows)))
        self.steps = int(_steps_of(rows[-1])) if rows else 0

    def _widen(self, new: list[str]) -> None:
        ending = b"," * len(new) + b"\n"
        rows = b"".join(row.rstrip(b"\r\n") + ending for row in self._read()[1])
        write_atomically(self._folder / METRICS, _header(self._names + new) + rows)
        self._names += new
        with self._file:
            self._file = self._locked()


def read_curve(folder: Path, metric: str) -> list[tuple[float, float]]:
    """Steps and values, where there is a finite value."""
    path = folder / METRICS
    header, rows = _split(path.read_bytes())
    if not (names := _names_in(header)):
        return []
    column, curve = names.index(checks.choice("metric", metric, names)), []
    for line, row in enumerate(rows, header.count(b"\n") + 1):
        try:
            if row.strip() and (cell := row.split(b",")[column].strip(b'"\r\n')):
                curve.append((_steps_of(row), float(cell)))
        except (IndexError, ValueError):
            raise ValueError(f"line {line} of {path} has no number for {metric}") from None
    return [point for point in curve if math.isfinite(point[1])]


def read_names(folder: Path) -> list[str]:
    return _names_in(_split((folder / METRICS).read_bytes())[0])


def _split(data: bytes) -> tuple[bytes, list[bytes]]:
    """The header, whose names may hold line ends, and the rows. Both only where they are whole."""
    header, lines = b"", [line + b"\n" for line in data.split(b"\n")[:-1]]
    for count, line in enumerate(lines, 1):
        header += line
        if header.count(b'"') % 2 == 0:
            return header, lines[count:]
    return b"", []


def _steps_of(row: bytes) -> float:
    """A blank line at the end goes with the rows that are dropped."""
    return float(row.partition(b",")[0].strip(b'"')) if row.strip() else math.inf


def _names_in(header: bytes) -> list[str]:
    return next(csv.reader(io.StringIO(header.decode("utf-8-sig", "replace"), newline="")), [])


def _header(names: list[str]) -> bytes:
    line = io.StringIO()
    csv.writer(line).writerow(names)
    return line.getvalue().removesuffix("\r\n").encode() + b"\n"


def _encodable(name: str) -> str:
    return name if name.isascii() else name.encode(errors="backslashreplace").decode()
