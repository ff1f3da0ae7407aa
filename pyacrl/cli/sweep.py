"""`pyacrl sweep`."""

import dataclasses
import json
import math
import shlex
from collections.abc import Sequence
from pathlib import Path

from pyacrl import extras, machine
from pyacrl.cli.sweep_options import Request, parse
from pyacrl.cli.train_options import imports
from pyacrl.files import write_atomically
from pyacrl.records.folder import claim, require_unused
from pyacrl.records.stopping import Stop, Stopped
from pyacrl.runs.job import Job
from pyacrl.runs.processes import stop_workers
from pyacrl.runs.statistics import describe_interquartile_mean, interquartile_mean
from pyacrl.runs.sweep import report
from pyacrl.runs.sweep.plan import JOURNAL, Plan, held

BEST, TRIALS, PLOT, SCORES = "best.toml", "trials.csv", "sweep.png", "scores.json"


def main(arguments: Sequence[str]) -> None:
    request = parse(arguments)
    if machine.launched_ranks() > 1:
        raise ValueError("a sweep starts processes of its own: run it without torchrun")
    if request.folder is not None and not request.resumes:
        require_unused(request.folder)
    extras.require("matplotlib", "sweep")  # better now than at the end
    folder = request.folder if request.folder and request.resumes else _start(request)
    with held(folder), Stop(pass_on=stop_workers) as stop:
        request.plan.write(folder)
        if winner := _search(request, folder, stop):
            _judge(request, winner, folder, stop)
    if stop.asked:
        command = shlex.join(
            ["pyacrl", "sweep", *imports(request.plan.job), "--resume", str(folder)]
        )
        storage = " with the same --storage" * request.plan.is_shared
        raise Stopped(stop.asked, f"stopped; to go on{storage}: {command}")


def _start(request: Request) -> Path:
    from pyacrl.runs.sweep.study import Study  # Optuna, which --help does without

    plan, job = request.plan, request.plan.job
    if request.storage:
        Study(plan, request.storage)  # if it is another question's, no folder is left behind
    with claim(request.folder, f"{job.env}-{job.algo}-sweep", job.toml()) as folder:
        plan.write(folder)
    return folder


def _search(request: Request, folder: Path, stop: Stop) -> Job | None:
    """The best trial's job, unless the search was stopped."""
    from pyacrl.runs.sweep.search import search
    from pyacrl.runs.sweep.study import Study

    plan, job, storage = request.plan, request.plan.job, request.storage or str(folder / JOURNAL)
    (study := Study(plan, storage)).recover()
    title, steps = f"{job.algo.upper()} on {job.env}", job.settings.total_steps
    print(f"Tuning {title}: {', '.join(plan.ranges)}")
    print(f"A trial is {job.seeds} x {steps:,} steps; the budget is {_budget(plan)}")
    print(f"Sweep folder {folder}", flush=True)
    try:
        search(
            plan, storage, (plan.seconds or math.inf) - study.seconds_spent(), request.jobs, stop
        )
    finally:
        results = study.results()
        write_atomically(folder / TRIALS, report.table(results, [*plan.ranges]))
    if (best := report.best_of(results)) is None:
        if stop.asked:
            return None
        raise RuntimeError(
            f"no trial has finished in {_budget(plan)}: resume with more, or lower --total-steps"
        )
    winner = dataclasses.replace(job, seeds=1).with_settings(seed=None, **best.settings)
    (folder / SCORES).unlink(missing_ok=True)  # it may be an earlier winner's
    winner.write(folder / BEST)
    write_atomically(folder / PLOT, report.plot(results, title))
    if running := study.running():
        print(f"{running} more are running elsewhere: --resume takes them in once they have ended")
    print(f"The best of {len(results)} trials is trial {best.number}: {best.score:.5g}")
    print(f"  {report.describe_settings(best.settings)}", flush=True)
    return None if stop.asked else winner


def _judge(request: Request, winner: Job, folder: Path, stop: Stop) -> None:
    """The best of many scores is partly luck, so it is no estimate."""
    from pyacrl.runs.sweep.search import rescore

    seeds, start = request.plan.fresh_seeds, request.plan.job.with_settings(seed=None)
    print(f"On {len(seeds)} fresh seeds, the interquartile mean of the greedy return:", flush=True)
    candidates = [winner] if start.settings == winner.settings else [winner, start]
    outcomes = rescore(candidates, seeds, request.jobs, stop)
    if stop.asked:
        return
    scores: dict[str, object] = {"seeds": [*seeds]}
    for name, outcome in (("winner", outcomes[0]), ("start", outcomes[-1])):
        scores[name] = found = outcome if isinstance(outcome, list) else None
        words = describe_interquartile_mean(found) if found else f"fails ({outcome})"
        print(f"  The {'winner' if name == 'winner' else 'starting settings'}: {words}")
    write_atomically(folder / SCORES, json.dumps(scores).encode())
    if isinstance(outcomes[0], Exception):
        raise outcomes[0]
    means = [interquartile_mean(each) for each in outcomes if isinstance(each, list)]
    if len(means) == 2 and means[0] <= means[1]:
        print("The winner is no better. More --seeds or --eval-episodes would leave less to luck.")
    print(f"To train it: {shlex.join(['pyacrl', 'train', '--config', str(folder / BEST)])}")


def _budget(plan: Plan) -> str:
    limits = plan.trials and f"{plan.trials:,} trials", plan.seconds and f"{plan.seconds:g} seconds"
    return " or ".join(limit for limit in limits if limit)
