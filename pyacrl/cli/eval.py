"""`pyacrl eval`."""

import argparse
import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pyacrl.cli.arguments import add_playing, checkpoint_parser, open_checkpoint
from pyacrl.records.display import figures
from pyacrl.records.folder import chosen_checkpoint, seed_runs
from pyacrl.runs.statistics import describe_interquartile_mean, describe_mean


def main(arguments: Sequence[str]) -> None:
    parser = checkpoint_parser("eval", "Score a saved agent, or each in a folder of seeds.")
    add_playing(parser, episodes=100)
    parser.add_argument("--max-steps", type=int, help="of one episode")
    options = parser.parse_args(arguments)
    what = (
        f"{'Sampled' if options.stochastic else 'Greedy'} return over {options.episodes} episodes"
    )
    if seeds := sorted(seed_runs(options.run), key=lambda path: (len(path.name), path.name)):
        return _score_seeds(seeds, options, what)
    title, result = _play(options)
    print(title)
    print(f"{what}: {describe_mean(result.returns)}")
    print(f"Episode length: {describe_mean(result.lengths)}")
    if result.info:
        print(f"Mean last info: {', '.join(figures(result.info))}")


def _score_seeds(seeds: list[Path], options: argparse.Namespace, what: str) -> None:
    for folder in seeds:  # leaving one out would flatter the rest
        chosen_checkpoint(folder, options.best)
    print(f"{what} a seed")
    scores = []
    for folder in seeds:
        title, result = _play(argparse.Namespace(**vars(options) | {"run": folder}))
        scores.append(result.mean)
        print(f"Seed {folder.name.removeprefix('seed-')}: {result.mean:.5g} ({title})", flush=True)
    print(f"Interquartile mean of {len(scores)} seeds: {describe_interquartile_mean(scores)}")
    print(f"Mean: {describe_mean(scores)}")


def _play(options: argparse.Namespace) -> tuple[str, Any]:
    saved = open_checkpoint(options)
    with contextlib.closing(saved.player(options.env, options.episodes)) as agent:
        play = {"seed": options.seed}
        if options.max_steps is not None:
            play["max_steps"] = options.max_steps
        result = agent.evaluate(options.episodes, deterministic=not options.stochastic, **play)
    env = options.env or saved.tree["env"]["id"] or saved.tree["env"]["name"]
    return f"{agent.name.upper()} after {agent.num_timesteps:,} steps, on {env}", result
