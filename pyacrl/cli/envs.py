"""`pyacrl envs`."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

from gymnasium import spaces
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
    for env_id in native_envs():
        try:
            env = native_envs()[env_id]
        except (ImportError, ValueError) as error:
            print(f"pyacrl: {env_id} cannot be loaded: {error}", file=sys.stderr)
            continue
        table.add_row(
            env.id,
            _brief(env.observation_space()),
            _brief(env.action_space()),
            str(env.max_episode_steps or "none"),
            " ".join(env.keywords),
            " ".join(name for name, by_env in all_presets().items() if env.id in by_env),
        )
    console = Console(markup=False)
    console.width = console.width if console.is_terminal else 160
    console.print(table)


def _brief(space: spaces.Space[Any]) -> str:
    if isinstance(space, spaces.Dict):
        return f"Dict({', '.join(space.keys())})"
    return (
        f"Box({', '.join(map(str, space.shape))})" if isinstance(space, spaces.Box) else str(space)
    )
