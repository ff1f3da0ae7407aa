"""What a sweep is asked to do, and that as files in its folder."""

import contextlib
import dataclasses
import fcntl
import json
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from pyacrl import checks
from pyacrl.files import write_atomically
from pyacrl.records.folder import CONFIG
from pyacrl.runs.job import Job, read_values
from pyacrl.runs.sweep.ranges import EACH_MACHINES

PLAN, JOURNAL = "sweep.json", "study.journal"
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    job: Job  # where the search starts, and how many seeds a trial has
    ranges: dict[str, Any]
    trials: int | None = None
    seconds: float | None = None
    pruning: bool = True
    final_seeds: int = 10
    study: str = "pyacrl"
    is_shared: bool = False  # the storage's address may hold a password, so no file keeps it
    owner: str = dataclasses.field(default_factory=lambda: secrets.token_hex(8))  # of its trials

    def __post_init__(self) -> None:
        checks.integer("--eval-episodes", self.job.eval_episodes)
        checks.integer("--final-seeds", self.final_seeds)
        if self.trials is not None:
            checks.integer("--trials", self.trials)

    @property
    def trial_seeds(self) -> range:
        """Every trial has the same, so that luck tells less between them."""
        first = self.job.settings.seed or 0
        return range(first, first + self.job.seeds)

    @property
    def fresh_seeds(self) -> range:
        return range(self.trial_seeds.stop, self.trial_seeds.stop + self.final_seeds)

    def question(self) -> dict[str, Any]:
        """All that must be the same for two trials' scores to be compared."""
        values = {k: v for k, v in self.job.values().items() if k not in EACH_MACHINES}
        values |= {"seed": self.trial_seeds.start, "ranges": self.ranges}
        return dict(json.loads(json.dumps(values)))

    def write(self, folder: Path) -> None:
        values = {name: value for name, value in vars(self).items() if name != "job"}
        write_atomically(folder / PLAN, json.dumps(values, indent=2).encode() + b"\n")

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (folder / PLAN).is_file():
            raise FileNotFoundError(f"there is no sweep to resume in {folder}")
        job = Job.from_values(read_values(folder / CONFIG))
        try:
            return cls(job=job, **json.loads((folder / PLAN).read_bytes()))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{folder / PLAN} is damaged: {error}") from None


@contextlib.contextmanager
def held(folder: Path) -> Iterator[None]:
    """So that any trial which the folder's owner has running is known to be dead."""
    with (folder / CONFIG).open("r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            advice = "to share a sweep, give each a folder of its own and one --storage"
            raise RuntimeError(f"another process is sweeping in {folder}; {advice}") from None
        except OSError:  # some network file systems have no locks
            pass
        yield


def parse_duration(text: str) -> float:
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?([smhd]?)", text.strip().lower())
    if not found or not float(found[1]):
        raise ValueError(f"--time must be a length such as 90s, 10m or 1.5h, not {text!r}")
    return float(found[1]) * _SECONDS[found[2]]
