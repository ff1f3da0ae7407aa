"""`pyacrl envs`."""

import argparse
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table

from pyacrl.envs import native_envs
from pyacrl.presets import all_presets


def main(arguments: Sequence[str]) -> None:
    argparse.ArgumentParser("pyacrl envs", description="List the native envs.").parse_args(
        arguments
    )
    table = Table(box=None)
    table.add_column("Env", no_wrap=True)
    for heading in ("Observation", "Action", "Limit", "Keywords", "Presets"):
        table.add_column(heading, overflow="fold")
    for env in native_envs().values():
        table.add_row(
            env.id,
            f"Box({len(env.observation_low)})",
            f"Discrete({env.action_choices})"
            if env.action_choices
            else f"Box({len(env.action_low)})",
            str(env.max_episode_steps),
            " ".join(env.keywords),
            " ".join(name for name, by_env in all_presets().items() if env.id in by_env),
        )
    console = Console(markup=False)
    console.width = console.width if console.is_terminal else 160
    console.print(table)
