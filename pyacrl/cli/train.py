"""`pyacrl train`."""

import contextlib
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyacrl import machine
from pyacrl.cli.train_options import Request, imports, parse
from pyacrl.records.display import figures, plain_console
from pyacrl.records.folder import CONFIG, claim, named, require_unused
from pyacrl.records.stopping import Stop, Stopped

if TYPE_CHECKING:
    from rich.console import Console

    from pyacrl import Agent


def main(arguments: Sequence[str]) -> None:
    request = parse(arguments)
    if request.folder is not None and not request.resumes:
        require_unused(request.folder)
    console = plain_console()
    folder, stop = (_train_one if request.job.seeds == 1 else _train_seeds)(request, console)
    if stop.asked and folder is not None:
        command = shlex.join(["pyacrl", "train", *imports(request.job), "--resume", str(folder)])
        raise Stopped(stop.asked, f"stopped and saved; to go on: {command}")


def _train_one(request: Request, console: "Console") -> tuple[Path | None, Stop]:
    from pyacrl.runs.statistics import describe_mean
    from pyacrl.runs.training import open_agent

    job, source = request.job, request.folder if request.resumes else request.fork
    with contextlib.ExitStack() as stack:
        agent = stack.enter_context(contextlib.closing(open_agent(job, source, request.trusts_env)))
        stop, folder = stack.enter_context(Stop()), None
        if agent.ranks.rank == 0:  # it keeps the folder and speaks for the job
            folder = stack.enter_context(named(request.folder, f"{job.env}-{job.algo}"))
            _introduce(request, f"seed {agent.config.seed}", folder, console)
            _describe(agent, request, console)
        agent.learn(out=folder or "", resume=request.resumes, **job.run_options())
    if folder and not stop.asked and agent.metrics and (result := agent.metrics.evaluation):
        score = describe_mean(result.returns)
        console.print(f"Greedy return over {job.eval_episodes} episodes: {score}")
        if result.info:
            console.print(f"Mean last info: {', '.join(figures(result.info))}")
    return folder, stop


def _train_seeds(request: Request, console: "Console") -> tuple[Path, Stop]:
    from pyacrl.runs.processes import stop_workers
    from pyacrl.runs.seeds import train_seeds
    from pyacrl.runs.statistics import describe_mean

    if machine.launched_ranks() > 1:
        raise ValueError("--seeds shares out the cores itself: run it without torchrun")
    first = request.job.settings.seed or 0
    job, scores = request.job.with_settings(seed=first), []
    started = _started(
        request._replace(job=job), f"seeds {first} to {first + job.seeds - 1}", console
    )
    with Stop(pass_on=stop_workers) as stop, started as folder:
        for seed, score in train_seeds(job, folder, request.trusts_env, stop):
            if score is not None:
                scores.append(score)
                console.print(f"Seed {seed}: greedy return {score:.5g}")
            elif not stop.asked:
                console.print(f"Seed {seed}: trained")
        job.write(folder / CONFIG)  # with what a resume changed, now that the seeds took it
    if len(scores) == job.seeds:
        console.print(f"Greedy return over {job.seeds} seeds: {describe_mean(scores)}")
    return folder, stop


@contextlib.contextmanager
def _started(request: Request, seeds: str, console: "Console") -> Iterator[Path]:
    job, folder = request.job, request.folder
    with contextlib.ExitStack() as stack:
        if folder is None or not request.resumes:
            folder = stack.enter_context(claim(folder, f"{job.env}-{job.algo}", job.toml()))
        _introduce(request, seeds, folder, console)
        yield folder


def _introduce(request: Request, seeds: str, folder: Path, console: "Console") -> None:
    job = request.job
    source = "the tuned preset" if job.is_tuned else "the general preset"
    source = source if job.preset else "default settings"
    source = "the run's settings" if request.resumes or request.fork else source
    source = f"{request.config} over {source}" if request.config else source
    console.print(f"{job.algo.upper()} on {job.env} with {source}, {seeds}")
    console.print(f"Run folder {folder}")


def _describe(agent: "Agent[Any]", request: Request, console: "Console") -> None:
    ranks = f", {agent.ranks.size} ranks" * (agent.ranks.size > 1)
    console.print(f"Device {agent.device} ({agent.device_reason}), {agent.engine} engine{ranks}")
    first, total = agent.num_timesteps, agent.config.total_steps
    if first:
        advice = "; raise --total-steps to train on" if first >= total else ""
        verb = "Resuming" if request.resumes else f"Forking {request.fork}"
        console.print(f"{verb} at step {first:,} of {total:,}{advice}")
    elif request.resumes:
        console.print("The run has no checkpoint of any step, so it starts again")
