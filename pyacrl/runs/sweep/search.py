"""Runs trials across the cores until the budget is spent, and then the final seeds."""

import functools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pyacrl.records.stopping import Stop
from pyacrl.runs.job import Job
from pyacrl.runs.processes import run_calls, share_cores
from pyacrl.runs.sweep.plan import Plan
from pyacrl.runs.sweep.report import describe_trial
from pyacrl.runs.sweep.study import Outcome, Study

_MOST_FAILURES = 5  # before any success. More show a fault in the env, and not in the settings.


def search(plan: Plan, storage: str, seconds: float, jobs: int | None, stop: Stop) -> None:
    """Prints a line for each trial. Those under way after `seconds` are cut off."""
    workers, threads = share_cores(plan.job, plan.trials or 2**31, jobs)
    deadline = time.time() + seconds
    list(run_calls(_work, [(plan, storage, threads, deadline)] * workers, workers, stop))


def rescore(candidates: Sequence[Job], seeds: range, jobs: int | None, stop: Stop) -> list[Outcome]:
    """For each job, its seeds' greedy returns, or else what kept one of them from having any."""
    workers, threads = share_cores(candidates[0], len(candidates) * len(seeds), jobs)
    calls = [(job.with_settings(threads=threads), seed) for job in candidates for seed in seeds]
    each = iter([*run_calls(_try_seed, calls, workers, stop)])
    return [_joined([next(each) for _ in seeds]) for _ in candidates]


def _joined(outcomes: list[Outcome]) -> Outcome:
    scores = []
    for outcome in outcomes:
        if not isinstance(outcome, list):
            return outcome
        scores += outcome
    return scores


def _try_seed(job: Job, seed: int, stop: Stop) -> Outcome:
    return _try(job, {}, [seed], stop, math.inf, lambda *_: True)


def _work(plan: Plan, storage: str, threads: int, deadline: float, stop: Stop) -> None:
    started, study = time.time(), Study(plan, storage)
    job = plan.job.with_settings(threads=threads)
    while not stop.asked and time.time() < deadline and (asked := study.ask()):
        trial, settings = asked
        judge = functools.partial(_is_promising, trial)
        study.tell(
            trial, started, outcome := _try(job, settings, plan.trial_seeds, stop, deadline, judge)
        )
        started, results = time.time(), study.results()
        for result in results:
            if result.number == trial.number:
                print(describe_trial(result, results), flush=True)
        is_enough = len(results) >= min(_MOST_FAILURES, plan.trials or math.inf)
        if isinstance(outcome, Exception) and is_enough and all(each.error for each in results):
            raise outcome


def _is_promising(trial: Any, stage: int, training_return: float) -> bool:
    trial.report(training_return, stage)
    return not trial.should_prune()


def _try(
    job: Job,
    settings: dict[str, Any],
    seeds: Iterable[int],
    stop: Stop,
    deadline: float,
    is_promising: Callable[[int, float], bool],
) -> Outcome:
    from pyacrl.runs.sweep.scoring import score_seeds  # torch, which a parent does without

    def goes_on() -> bool:
        return not stop.asked and time.time() < deadline

    outcome: Outcome = "cut off"
    try:
        with stop.interruptible():
            if goes_on():
                scores = score_seeds(job.with_settings(**settings), seeds, goes_on, is_promising)
                outcome = scores or ("pruned" if goes_on() else "cut off")
    except Exception as error:
        outcome = "cut off" if stop.asked else error  # a signal may end an env's processes too
    return outcome
