"""Trains several seeds of one job, each in a folder of its own."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyacrl.config import A3CConfig, NPGConfig
from pyacrl.envs.opening import is_native
from pyacrl.records.stopping import Stop
from pyacrl.runs.job import Job
from pyacrl.runs.processes import run_calls, share_cores

if TYPE_CHECKING:
    from pyacrl.training.agent import Agent

_WAVE = 2  # agents in memory for each core


def train_seeds(
    job: Job, folder: Path, trusts_env: bool, stop: Stop
) -> Iterator[tuple[int, float | None]]:
    """Each seed in order, with its greedy return if it has one. Those in `folder` are resumed.

    They are a population where its agents would each take a core, and otherwise have processes.
    """
    first = job.settings.seed or 0
    seeds, (workers, threads) = range(first, first + job.seeds), share_cores(job, job.seeds)
    single = dataclasses.replace(job, seeds=1)
    is_together = _is_all_native(job)
    single = single if is_together else single.with_settings(threads=threads)
    jobs = [single.with_settings(seed=seed) for seed in seeds]
    size = _WAVE * workers if is_together else 1
    calls = [(jobs[i : i + size], folder, trusts_env, workers) for i in range(0, len(jobs), size)]
    waves = run_calls(_train_together, calls, 1 if is_together else workers, stop)
    return zip(seeds, itertools.chain.from_iterable(waves), strict=True)


def _is_all_native(job: Job) -> bool:
    """As far as the settings tell. If they mislead, the seeds only take turns."""
    config = job.settings
    mode = config.vectorization_mode
    uses_torch = config.engine == "torch" or config.network == "cnn"
    is_fused = not (uses_torch or job.eval_env or isinstance(config, NPGConfig | A3CConfig))
    return is_fused and (mode == "jit" or is_native(job.env, mode, config.env_kwargs))


def _train_together(
    jobs: list[Job], folder: Path, trusts_env: bool, at_once: int, stop: Stop
) -> list[float | None]:
    if stop.asked:
        return [None] * len(jobs)
    from pyacrl.runs.training import open_agent  # torch, which a parent of processes does without
    from pyacrl.training.population import Population

    def place(seed: int | None) -> Path:
        return folder / f"seed-{seed}"

    scores: dict[object, float | None] = {}

    def train(agent: "Agent[Any]", callbacks: list[Any]) -> None:
        if not stop.asked:
            kept: Any = {"out": place(agent.config.seed), "resume": True, "progress": False}
            metrics = agent.learn(None, callbacks, **kept, **jobs[0].run_options()).metrics
            if metrics and metrics.evaluation and not stop.asked:
                scores[agent] = metrics.evaluation.mean

    with contextlib.ExitStack() as stack:
        agents = (open_agent(job, place(job.settings.seed), trusts_env) for job in jobs)
        opened = [stack.enter_context(contextlib.closing(agent)) for agent in agents]
        Population(opened, at_once=at_once).train(train)
    return [*map(scores.get, opened)]
