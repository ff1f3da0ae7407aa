"""`pyacrl train`."""

import contextlib
import dataclasses
import shlex
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyacrl import machine
from pyacrl.cli.train_options import Request, parse
from pyacrl.runs.folder import CONFIG, claim, require_unused
from pyacrl.runs.stopping import Stop, Stopped

if TYPE_CHECKING:
    from rich.console import Console

    from pyacrl import Agent, Metrics
    from pyacrl.runs.training import Run


def main(arguments: Sequence[str]) -> None:
    request = parse(arguments)
    if request.folder is not None and not request.resumes:
        require_unused(request.folder)
    from rich.console import Console  # here, like the others, so that --help is quick

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    folder, stop = (_train_one if request.job.seeds == 1 else _train_seeds)(request, console)
    if stop.asked and folder is not None:
        env = [request.job.env] if ":" in request.job.env else []
        command = shlex.join(["pyacrl", "train", *env, "--resume", str(folder)])
        raise Stopped(stop.asked, f"stopped and saved; to go on: {command}")


def _train_one(request: Request, console: "Console") -> tuple[Path | None, Stop]:
    from pyacrl.runs.statistics import describe_mean
    from pyacrl.runs.training import Run, open_agent

    job, resumed = request.job, request.folder if request.resumes else None
    with contextlib.closing(open_agent(job, resumed, request.trusts_env)) as agent, Stop() as stop:
        if agent.ranks.rank:  # rank 0 keeps the folder and speaks for the job
            with stop.interruptible():
                agent.learn(callback=lambda _: not stop.asked)
            return None, stop
        seeded = dataclasses.replace(job, settings=agent.config)
        with _started(request._replace(job=seeded), f"seed {agent.config.seed}", console) as folder:
            ranks = f", {agent.ranks.size} ranks" * (agent.ranks.size > 1)
            engine = f"{agent.engine} engine{ranks}"
            console.print(f"Device {agent.device} ({agent.device_reason}), {engine}")
            if request.resumes and not agent.num_timesteps:
                console.print("The run has no checkpoint of any step, so it starts again")
            run = Run(job, agent, folder, stop)
            train_with_progress(run, agent, console)
        if result := run.evaluate():
            score = describe_mean(result.returns)
            console.print(f"Greedy return over {job.eval_episodes} episodes: {score}")
    return folder, stop


def _train_seeds(request: Request, console: "Console") -> tuple[Path, Stop]:
    from pyacrl.runs.seeds import stop_workers, train_seeds
    from pyacrl.runs.statistics import describe_mean

    if machine.launched_ranks() > 1:
        raise ValueError("--seeds starts processes of its own: run it without torchrun")
    first = request.job.settings.seed or 0
    job, scores = request.job.with_settings(seed=first), []
    started = _started(
        request._replace(job=job), f"seeds {first} to {first + job.seeds - 1}", console
    )
    with Stop(pass_on=stop_workers) as stop, started as folder:
        for seed, score in train_seeds(job, folder, request.trusts_env):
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
    source = "the tuned preset" if job.is_tuned else "the general preset"
    source = source if job.preset else "default settings"
    source = "the run's settings" if request.resumes else source
    with contextlib.ExitStack() as stack:
        if folder is None or not request.resumes:
            folder = stack.enter_context(claim(folder, f"{job.env}-{job.algo}", job.toml()))
        console.print(f"{job.algo.upper()} on {job.env} with {source}, {seeds}")
        console.print(f"Run folder {folder}")
        yield folder


def train_with_progress(run: "Run", agent: "Agent[Any]", console: "Console") -> None:
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    first, total = agent.num_timesteps, agent.config.total_steps
    if first:
        advice = "; raise --total-steps to train on" if first >= total else ""
        console.print(f"Resuming at step {first:,} of {total:,}{advice}")
    columns = BarColumn(), TextColumn("{task.description}", markup=False), TimeRemainingColumn()
    is_hidden = not console.is_terminal
    with Progress(*columns, console=console, refresh_per_second=4, disable=is_hidden) as bar:
        task = bar.add_task("starting", total=total, completed=first)
        start = printed = time.perf_counter()

        def show(metrics: "Metrics", is_last: bool = False) -> None:
            nonlocal printed
            status = f"{metrics.steps:,} steps, return {metrics.episode_return:.1f}"
            bar.update(task, completed=metrics.steps, description=status)
            if is_hidden and (is_last or time.perf_counter() - printed > 10):
                printed = time.perf_counter()  # a log file gets a line now and then
                console.print(str(metrics))

        run.train(show)
        seconds = time.perf_counter() - start
        if agent.metrics is not None:
            show(agent.metrics, is_last=True)
    steps = agent.num_timesteps - first
    console.print(f"Trained {steps:,} steps in {seconds:.2f} s ({steps / seconds:,.0f} steps/s)")
