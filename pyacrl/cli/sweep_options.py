"""Reads `pyacrl sweep`'s options. Those that it does not know are `pyacrl train`'s."""

import argparse
import dataclasses
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pyacrl import checks
from pyacrl.cli import train_options
from pyacrl.cli.arguments import Parser, named_env
from pyacrl.envs.outline import outline_of
from pyacrl.runs.sweep.plan import Plan, parse_duration
from pyacrl.runs.sweep.ranges import default_ranges, parse_ranges, read_ranges
from pyacrl.spaces import action_layout

_TRIALS, _SEEDS = 50, 3
_OF_RUN_FOLDERS = ("log_every", "tensorboard", "eval_every", "fork")
_EPILOG = """The env, --algo, --config, --env-kwargs, --total-steps, --eval-episodes, --eval-env,
--seed and every setting are as in `pyacrl train`. A setting on the command line is not tuned."""


class Request(NamedTuple):
    plan: Plan
    folder: Path | None
    resumes: bool
    storage: str | None
    jobs: int | None


def parse(arguments: Sequence[str]) -> Request:
    about = {"description": "Tune settings with Optuna.", "epilog": _EPILOG, "allow_abbrev": False}
    parser = Parser("pyacrl sweep", "pyacrl sweep ENV [options]", **about)  # type: ignore[arg-type]
    add = parser.add_argument
    add("--trials", type=int, help=f"end after this many; {_TRIALS} if there is no --time")
    add("--time", help="end after this long, such as 90s, 10m or 2h")
    add("--ranges", type=Path, help="a TOML file of what to tune, in place of the default ranges")
    add("--seeds", type=int, help=f"of each trial; default: {_SEEDS}")
    add("--final-seeds", type=int, help=f"fresh ones for the winner; default: {Plan.final_seeds}")
    add("--pruning", action=argparse.BooleanOptionalAction, help="end poor trials early (default)")
    add("--jobs", type=int, help="trials at a time; by default, one a core")
    add("--out", type=Path, help="a new folder; by default, the next free one under runs/")
    add("--resume", type=Path, nargs="?", const=True, help="go on with this folder, or with --out")
    add("--storage", help="for several machines: a shared journal file, or a database's URL")
    add("--study", help=f"its name in the storage; default: {Plan.study}")
    options, rest = parser.parse_known_args(arguments)
    if options.jobs is not None:
        checks.integer("--jobs", options.jobs)
    folder = options.resume if isinstance(options.resume, Path) else options.out
    if options.resume and (folder is None or options.out not in (None, folder)):
        raise ValueError("name the sweep once: --resume FOLDER, or --out FOLDER --resume")

    plan = _resumed(options, rest, folder) if options.resume else _new(options, rest)
    if options.trials is not None or options.time is not None:
        seconds = None if options.time is None else parse_duration(options.time)
        plan = dataclasses.replace(plan, trials=options.trials, seconds=seconds)
    for name in ("final_seeds", "pruning"):
        if (value := getattr(options, name)) is not None:
            plan = dataclasses.replace(plan, **{name: value})
    return Request(plan, folder, bool(options.resume), options.storage, options.jobs)


def _new(options: argparse.Namespace, rest: Sequence[str]) -> Plan:
    named = train_options.named_options(rest)
    if idle := [name for name in named if name in _OF_RUN_FOLDERS]:
        raise ValueError(f"trials keep no run folders, so {_option(idle[0])} can have no effect")
    job = train_options.parse(rest, "sweep").job
    seeds = (job.seeds if job.seeds > 1 else _SEEDS) if options.seeds is None else options.seeds
    job, config = dataclasses.replace(job, seeds=seeds), job.settings
    actions = outline_of(job.env, config.vectorization_mode, config.env_kwargs).action_space
    if options.ranges is None:
        ranges = default_ranges(config, action_layout(actions).continuous > 0, named)
        parse_ranges(ranges, config)
    else:
        ranges = read_ranges(options.ranges, config)
    if both := [name for name in named if name in ranges]:
        raise ValueError(f"{_option(both[0])} fixes a setting that {options.ranges} tunes")
    study = options.study or Plan.study
    return Plan(
        job=job, ranges=ranges, trials=_TRIALS, study=study, is_shared=bool(options.storage)
    )


def _resumed(options: argparse.Namespace, rest: Sequence[str], folder: Path) -> Plan:
    """It takes the command that began the sweep, or no more than the folder."""
    plan = Plan.read(folder)
    env, imports = plan.job.env, train_options.imports(plan.job)
    names_only_envs = [*rest] in ([], [env], imports, [env, *imports])
    if not names_only_envs or options.ranges or options.seeds or options.study:
        asked = _new(options, rest if rest or imports else [env])
        known = plan.question() | {"study": plan.study}
        for name, value in (asked.question() | {"study": asked.study}).items():
            if value != known[name]:
                raise ValueError(f"the sweep in {folder} has {name} {known[name]}, not {value}")
    elif not {*imports} <= {*rest}:
        command = shlex.join(["pyacrl", "sweep", *imports, "--resume", str(folder)])
        raise ValueError(f"this sweep's env imports a module; if you trust it: {command}")
    if plan.is_shared and not options.storage:
        raise ValueError(f"the sweep in {folder} is shared: name its --storage again")
    if options.storage and not plan.is_shared:
        raise ValueError(f"the sweep in {folder} keeps its own trials, so it takes no --storage")
    named_env(env)
    named_env(plan.job.eval_env or "")
    return plan


def _option(name: str) -> str:
    return f"--{name.replace('_', '-')}"
