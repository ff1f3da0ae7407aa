"""What the commands' parsers share."""

import argparse
import os
import sys
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from pyacrl.records.folder import chosen_checkpoint

if TYPE_CHECKING:
    from pyacrl.runs.saved import SavedAgent


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}; see `{self.prog} --help`")


def named_env(env: str) -> str:
    """Lets `module:name` find a module in the working folder, which can hide no installed one."""
    if ":" in env and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return env


def checkpoint_parser(command: str, description: str) -> Parser:
    parser = Parser(f"pyacrl {command}", description=description)
    parser.add_argument("run", type=Path, help="a run folder or a checkpoint")
    parser.add_argument("--best", action="store_true", help="the run's best, not its latest")
    return parser


def add_playing(parser: Parser, episodes: int) -> None:
    parser.add_argument("--episodes", type=int, default=episodes, help="default: %(default)s")
    parser.add_argument("--env", type=named_env, help="an id or module:name to play on")
    parser.add_argument("--seed", type=int, help="episode i starts from this plus i")
    parser.add_argument("--stochastic", action="store_true", help="sample the actions")


def open_checkpoint(options: Any) -> "SavedAgent":
    path = chosen_checkpoint(options.run, options.best)  # a typo need not wait for torch
    from pyacrl.runs.saved import SavedAgent

    return SavedAgent(path)


def output_path(path: Path, suffixes: Collection[str]) -> Path:
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"--out must end in {' or '.join(suffixes)}, and {path} does not")
    return path
