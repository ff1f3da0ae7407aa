"""Trains one set of settings on several seeds, and scores each."""

import contextlib
import math
import statistics
from collections.abc import Callable, Iterable

from pyacrl.runs.job import Job
from pyacrl.runs.training import open_agent
from pyacrl.training.population import Population

STAGES = 10


def score_seeds(
    job: Job,
    seeds: Iterable[int],
    goes_on: Callable[[], bool],
    is_promising: Callable[[int, float], bool],
) -> list[float] | None:
    """Greedy returns, or None if either function says no.

    `is_promising` gets the seeds' mean training return after each stage but the last.
    """
    total = job.settings.total_steps
    with contextlib.ExitStack() as stack:
        agents = (open_agent(job.with_settings(seed=seed), None, True) for seed in seeds)
        opened = [stack.enter_context(contextlib.closing(agent)) for agent in agents]
        population = Population(opened, at_once=job.settings.threads)
        for stage in range(1, STAGES + 1):
            _learn_until(population, total * stage // STAGES, goes_on)
            if not goes_on():
                return None
            returns = [
                agent.metrics.episode_return if agent.metrics else math.nan for agent in opened
            ]
            mean = statistics.fmean(returns)
            if stage < STAGES and math.isfinite(mean) and not is_promising(stage, mean):
                return None
        return [agent.evaluate(job.eval_episodes, job.eval_env).mean for agent in population]


def _learn_until(population: Population, goal: int, goes_on: Callable[[], bool]) -> None:
    population.train(
        lambda agent, callbacks: agent.learn(
            max(goal - agent.num_timesteps, 0), [*callbacks, lambda _: goes_on()]
        )
    )
