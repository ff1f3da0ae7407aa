"""`pyacrl train`."""

import argparse
import dataclasses
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import tyro
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

import pyacrl
from pyacrl import checks
from pyacrl.config import CONFIGS, Config
from pyacrl.presets import all_presets

if TYPE_CHECKING:
    from pyacrl.training.agent import Agent
    from pyacrl.training.metrics import Metrics


def main(arguments: Sequence[str]) -> None:
    early = argparse.ArgumentParser("pyacrl train", add_help=False, allow_abbrev=False)
    early.add_argument("--algo", default="ppo")
    algorithm = checks.choice("--algo", early.parse_known_args(arguments)[0].algo.lower(), CONFIGS)

    # The env decides the defaults, so the options are read twice.
    presets = all_presets().get(algorithm, {})
    named = next((word for word in arguments if word in presets), None)
    env, config, episodes, use_preset = _parse(arguments, algorithm, presets.get(named or "", {}))
    if not use_preset or env != named:
        env, config, episodes, use_preset = _parse(arguments, algorithm, {})
    checks.integer("--eval-episodes", episodes, low=0)

    console = Console(markup=False, highlight=False, soft_wrap=True)
    agent = getattr(pyacrl, algorithm.upper())(env, **dataclasses.asdict(config))
    try:
        source = "the tuned preset" if use_preset and env == named else "default settings"
        console.print(f"{algorithm.upper()} on {env} with {source}, seed {agent.config.seed}")
        console.print(f"Device {agent.device} ({agent.device_reason}), {agent.engine} engine")
        _learn(agent, console)
        if episodes:
            result = agent.evaluate(episodes)
            console.print(
                f"Greedy return over {episodes} episodes: {result.mean:.1f} +/- {result.std:.1f}"
            )
    finally:
        agent.close()


def _parse(
    arguments: Sequence[str], algorithm: str, tuned: dict[str, Any]
) -> tuple[str, Config, int, bool]:
    defaults = CONFIGS[algorithm].from_settings(tuned)

    def train(
        env: str,
        /,
        settings: Annotated[type(defaults), tyro.conf.arg(name="")] = defaults,  # type: ignore[valid-type]
        algo: Annotated[str, tyro.conf.arg(metavar=f"{{{','.join(CONFIGS)}}}")] = algorithm,
        eval_episodes: int = 100,
        preset: bool = True,
    ) -> tuple[str, Config, int, bool]:
        """Train an agent and evaluate it.

        Args:
            env: A native or Gymnasium id, such as CartPole-v1.
            algo: The algorithm. It decides which settings there are.
            eval_episodes: Greedy episodes to play after training; 0 for none.
            preset: Start from the env's tuned settings, where there are some.
        """
        return env, settings, eval_episodes, preset

    return tyro.cli(train, args=list(arguments), prog="pyacrl train")


def _learn(agent: "Agent[Any]", console: Console) -> None:
    columns = BarColumn(), TextColumn("{task.description}", markup=False), TimeRemainingColumn()
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("starting", total=agent.config.total_steps)
        period = 0.1 if console.is_terminal else 10  # a log file gets a line now and then
        start = shown = time.perf_counter()

        def show(metrics: "Metrics") -> None:
            nonlocal shown
            now = time.perf_counter()
            if now - shown < period and metrics.steps < agent.config.total_steps:
                return
            shown = now
            status = f"{metrics.steps:,} steps, return {metrics.episode_return:.1f}"
            bar.update(task, completed=metrics.steps, description=status)
            if not console.is_terminal:
                console.print(str(metrics))

        agent.learn(callback=show)
        seconds = time.perf_counter() - start
    steps = agent.num_timesteps
    console.print(f"Trained {steps:,} steps in {seconds:.2f} s ({steps / seconds:,.0f} steps/s)")
