"""Keeps a run's folder up to date while its agent learns."""

import contextlib
import dataclasses
import json
import math
import time
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from pyacrl.checkpoint import container
from pyacrl.checkpoint.location import BEST, LATEST
from pyacrl.files import PathLike, write_atomically
from pyacrl.records.config_file import as_toml
from pyacrl.records.folder import CONFIG, SCORE, VERSIONS, read_starts, taken
from pyacrl.records.logs import Log
from pyacrl.training import logbook
from pyacrl.training.metrics import Metrics, Score
from pyacrl.versions import versions

_SAVE_PERIOD = 30.0  # seconds between two writes of the latest checkpoint
_SAVE_SHARE = 0.01  # of the run's time, at most, for each of the two checkpoints
_USUAL_SAVE = 0.005  # seconds; assumed until one has been timed


class Kept(Protocol):
    """What a folder asks of an agent."""

    @property
    def config(self) -> Any: ...
    @property
    def num_timesteps(self) -> int: ...
    def save(self, path: PathLike) -> None: ...


@dataclasses.dataclass
class Origin:
    """The checkpoint that an agent was last loaded from, or saved to by its run."""

    path: Path | None = None
    checksum: str | None = None
    was_saved: bool = False
    steps_ahead: int = 0  # of a resumed run, over those that its `learn` calls have asked for

    def note(self, path: Path, checksum: str | None, was_saved: bool = False) -> None:
        self.path, self.checksum, self.was_saved = path, checksum, was_saved

    def is_latest_of(self, folder: Path) -> bool:
        """If so, going on in that folder loses nothing."""
        return self.checksum is not None and self.checksum == container.checksum(folder / LATEST)


class Keeper:
    def __init__(self, agent: Kept, origin: Origin, folder: Path, options: dict[str, Any]) -> None:
        """`options` go before the settings in the folder's config."""
        self._agent, self._origin, self._folder, self._options = agent, origin, folder, options
        self._logged: logbook.Sums = {}  # since the last row
        self._logged_last: logbook.Sums = {}
        self._written: object = None  # the settings in the folder's config

    @contextlib.contextmanager
    def opened(self, is_new: bool, start: dict[str, Any]) -> Iterator[None]:
        """`start` is noted beside the versions."""
        agent, folder = self._agent, self._folder
        with contextlib.ExitStack() as stack:
            if is_new:
                stack.enter_context(taken(folder, self._toml()))
                if self._origin.path is not None:
                    start = start | {"forked_from": str(self._origin.path)}
            elif not self._options["env"]:  # a checkpoint may make a native env without its id
                with contextlib.suppress(ValueError, KeyError):
                    earlier = tomllib.loads((folder / CONFIG).read_text("utf-8-sig"))
                    self._options["env"] = earlier["env"]
            self._log = stack.enter_context(contextlib.closing(Log(folder)))
            self._log.start(Metrics._fields, agent.num_timesteps, self._options["tensorboard"])
            for partial in folder.glob(".*.partial"):  # a kill left it
                partial.unlink()
            self._write_config()
            if is_new or not self._origin.was_saved:  # a further `learn` call is no new start
                starts = [
                    *read_starts(folder),
                    {"from_step": agent.num_timesteps} | start | versions(),
                ]
                write_atomically(folder / VERSIONS, json.dumps(starts, indent=2).encode() + b"\n")
            if not (folder / LATEST).exists():  # so a run that lacks it has lost it
                self.save()
            yield

    def begin(self, goal: int, test: str | None) -> None:
        """With a `test`, the best checkpoint is that of the best score in it."""
        usual = max(min(goal // 100, max(goal // 1000, 100_000)), 1)
        self._period: int = self._options["log_every"] or usual
        self._plan_row(self._agent.num_timesteps)
        self._is_scored, self._best = test is not None, self._best_so_far(test)
        if self._agent.num_timesteps < goal:
            (self._folder / SCORE).unlink(missing_ok=True)  # it was an earlier policy's
        now = time.monotonic()
        self._due = {BEST: now + _USUAL_SAVE / _SAVE_SHARE, LATEST: now + _SAVE_PERIOD}

    def has_news(self, metrics: Metrics) -> bool:
        """Whether `keep` has anything to do."""
        return metrics.steps >= self._next_row or bool(metrics.logged or metrics.evaluation)

    def keep(self, metrics: Metrics) -> None:
        own = {name: (value, 1) for name, value in metrics.logged.items()}
        self._logged = logbook.added(self._logged, own)
        if metrics.steps >= self._next_row or metrics.evaluation is not None:
            self._plan_row(metrics.steps)
            self._write_row(metrics)
            is_best = not self._is_scored and metrics.episode_return >= self._best
            if is_best and self._save_if_due(BEST, 0):
                self._best = metrics.episode_return

    def flush(self) -> None:
        """Call now and then."""
        self._log.flush()
        self._save_if_due(LATEST, _SAVE_PERIOD)

    def keep_if_best(self, metrics: Metrics) -> None:
        """A callback, to come before any that may change the agent."""
        if metrics.evaluation is not None and metrics.evaluation.mean >= self._best:
            self.save(BEST)
            self._best = metrics.evaluation.mean

    def save(self, name: str = LATEST) -> None:
        self._write_config()  # first, or a kill could have a resume undo what was configured
        self._agent.save(path := self._folder / name)
        if name == LATEST:
            self._origin.note(path, container.checksum(path), was_saved=True)

    def finish(self, metrics: Metrics, has_new_score: bool = False) -> None:
        """Call after `save`, unless the run was cut short."""
        if metrics.steps > self._log.steps or has_new_score:
            self._write_row(metrics)
        if has_new_score:
            self.keep_if_best(metrics)
        elif not self._is_scored and metrics.episode_return >= self._best:
            write_atomically(self._folder / BEST, (self._folder / LATEST).read_bytes())

    def write_score(self, result: Score) -> None:
        info = {name: x if math.isfinite(x) else None for name, x in result.info.items()}
        score = {"steps": self._agent.num_timesteps, "mean": result.mean}
        text = json.dumps(score | {"returns": result.returns.tolist(), "info": info})
        write_atomically(self._folder / SCORE, text.encode())

    def _plan_row(self, steps: int) -> None:
        self._next_row = (steps // self._period + 1) * self._period

    def _write_row(self, metrics: Metrics) -> None:
        """Logged numbers are means since the last row, so that none falls between two."""
        row, logged = metrics.scalars(), self._logged
        if metrics.steps == self._log.steps:  # the same row again, now with a score
            logged = self._logged_last
        for name, value in logbook.means(logged).items():
            if not math.isnan(value):
                row[f"logged/{name}"] = value
        self._log.write(row)
        self._logged, self._logged_last = {}, logged

    def _save_if_due(self, name: str, period: float) -> bool:
        if (start := time.monotonic()) < self._due[name]:
            return False
        self.save(name)
        self._due[name] = start + max(period, (time.monotonic() - start) / _SAVE_SHARE)
        return True

    def _best_so_far(self, test: str | None) -> float:
        """A best that a score has chosen gives way to no return in training."""
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # absent or corrupt
            progress = container.read(self._folder / BEST)["progress"]
            if (score := progress.get("score")) and score["steps"] == progress["steps"]:
                if test is None:
                    return math.inf
                return float(score["mean"]) if score["test"] == test else -math.inf
            if test is None:  # max drops a NaN
                return max(-math.inf, float(progress["metrics"]["episode_return"]))
        return -math.inf

    def _write_config(self) -> None:
        if (config := self._agent.config) is not self._written:
            write_atomically(self._folder / CONFIG, self._toml())
            self._written = config

    def _toml(self) -> bytes:
        return as_toml(self._options | dataclasses.asdict(self._agent.config))
