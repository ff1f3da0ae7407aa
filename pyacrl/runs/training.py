"""Trains one seed in its folder."""

import contextlib
import dataclasses
import json
import math
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pyacrl import extras
from pyacrl.algorithms import agent_class
from pyacrl.checkpoint import container
from pyacrl.checkpoint.location import BEST, LATEST
from pyacrl.files import write_atomically
from pyacrl.runs.folder import CONFIG, SCORE, VERSIONS
from pyacrl.runs.job import Job
from pyacrl.runs.logs import Log
from pyacrl.runs.stopping import Stop
from pyacrl.training.agent import Agent
from pyacrl.training.evaluation import Evaluation
from pyacrl.training.metrics import Metrics
from pyacrl.training.saving import Checkpoint
from pyacrl.versions import versions

_SAVE_PERIOD = 30.0  # seconds between two writes of the latest checkpoint
_SAVE_SHARE = 0.01  # of the run's time, at most, for each of the two checkpoints
_USUAL_SAVE = 0.005  # seconds; assumed until one has been timed


def open_agent(job: Job, resumed: Path | None, trusts_env: bool) -> Agent[Any]:
    """A new agent, or the one that `resumed` holds, with whichever settings the job changes."""
    if job.tensorboard:
        extras.require("tensorboard", "tensorboard")
    kind, settings = agent_class(job.algo), dataclasses.asdict(job.settings)
    if resumed is None or not (resumed / LATEST).exists():
        return kind(job.env, **settings)
    saved = Checkpoint(resumed)
    changes = {name: value for name, value in settings.items() if value != saved.settings[name]}
    return kind.from_checkpoint(saved, job.env if trusts_env else None, **changes)


class Run:
    def __init__(self, job: Job, agent: Agent[Any], folder: Path, stop: Stop) -> None:
        self._job = dataclasses.replace(job, settings=agent.config)
        self._agent, self._folder, self._stop = agent, folder, stop
        total = agent.config.total_steps
        self._period = job.log_every or max(min(total // 100, max(total // 1000, 100_000)), 1)

    def train(self, show: Callable[[Metrics], None] = lambda _: None) -> None:
        """Up to the budget or a stop. However it ends, the agent is saved."""
        agent, folder = self._agent, self._folder
        with contextlib.closing(Log(folder)) as self._log:
            self._log.start(Metrics._fields, agent.num_timesteps, self._job.tensorboard)
            for partial in folder.glob(".*.partial"):  # a kill left it
                partial.unlink()
            self._job.write(folder / CONFIG)
            self._note_versions()
            if not (folder / LATEST).exists():  # so a run that lacks it has lost it
                agent.save(folder / LATEST)
            self._best = self._best_so_far()
            if agent.num_timesteps < agent.config.total_steps:
                (folder / SCORE).unlink(missing_ok=True)  # it was an earlier policy's
            now = time.monotonic()
            self._due = {BEST: now + _USUAL_SAVE / _SAVE_SHARE, LATEST: now + _SAVE_PERIOD}
            try:
                with self._stop.interruptible():
                    self._learn(show)
            except RuntimeError:
                if not self._stop.asked:  # a scheduler's signal also ends the envs' processes
                    raise
            finally:
                agent.save(folder / LATEST)
            if agent.metrics is not None and not self._stop.asked:
                if agent.metrics.steps > self._log.steps:
                    self._log.write(agent.metrics)
                if agent.metrics.episode_return >= self._best:
                    write_atomically(folder / BEST, (folder / LATEST).read_bytes())

    def evaluate(self) -> Evaluation | None:
        """None if none was asked for, or the run was stopped."""
        result = None
        if self._job.eval_episodes and not self._stop.asked:
            with self._stop.interruptible():
                result = self._agent.evaluate(self._job.eval_episodes)
        if result is not None:
            steps, returns = self._agent.num_timesteps, result.returns.tolist()
            score = {"steps": steps, "mean": result.mean, "returns": returns}
            write_atomically(self._folder / SCORE, json.dumps(score).encode())
        return result

    def _learn(self, show: Callable[[Metrics], None]) -> None:
        agent, stop, period = self._agent, self._stop, self._period
        next_row, next_look = (agent.num_timesteps // period + 1) * period, 0.0

        def watch(metrics: Metrics) -> bool:  # an iteration can take as little as 30 microseconds
            nonlocal next_row, next_look
            if metrics.steps >= next_row:
                next_row = (metrics.steps // period + 1) * period
                self._record(metrics)
            if (now := time.monotonic()) >= next_look:
                next_look = now + 0.1
                show(metrics)
                self._log.flush()
                self._save_if_due(LATEST, _SAVE_PERIOD)
            return not stop.asked

        agent.learn(callback=watch)
        if agent.num_timesteps < agent.config.total_steps and not stop.asked:
            stop.asked = signal.SIGTERM  # another rank heard the signal

    def _record(self, metrics: Metrics) -> None:
        self._log.write(metrics)
        if metrics.episode_return >= self._best and self._save_if_due(BEST, 0):
            self._best = metrics.episode_return

    def _save_if_due(self, name: str, period: float) -> bool:
        if (start := time.monotonic()) < self._due[name]:
            return False
        self._agent.save(self._folder / name)
        self._due[name] = start + max(period, (time.monotonic() - start) / _SAVE_SHARE)
        return True

    def _best_so_far(self) -> float:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # absent or corrupt
            metrics = container.read(self._folder / BEST)["progress"]["metrics"]
            return max(-math.inf, float(metrics["episode_return"]))  # which drops a NaN
        return -math.inf

    def _note_versions(self) -> None:
        """One entry for each time that the run was started."""
        path, agent = self._folder / VERSIONS, self._agent
        earlier = []
        with contextlib.suppress(OSError, ValueError, TypeError):  # absent or corrupt
            earlier = [dict(entry) for entry in json.loads(path.read_bytes())]
        used = {"from_step": agent.num_timesteps, "device": str(agent.device)}
        entries = [*earlier, used | {"engine": agent.engine} | versions()]
        write_atomically(path, json.dumps(entries, indent=2).encode() + b"\n")
