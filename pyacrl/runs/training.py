"""From a job to its agent."""

import dataclasses
from pathlib import Path
from typing import Any

from pyacrl.algorithms import agent_class
from pyacrl.checkpoint.location import LATEST
from pyacrl.records.folder import CONFIG
from pyacrl.runs.job import Job, read_values
from pyacrl.training.agent import Agent
from pyacrl.training.saving import Checkpoint


def open_agent(job: Job, source: Path | None, trusts_env: bool) -> Agent[Any]:
    """A new agent, or that of a checkpoint or a run, with whichever settings the job changes."""
    kind, settings = agent_class(job.algo), dataclasses.asdict(job.settings)
    if source is None or not (source.is_file() or (source / LATEST).exists()):
        return kind(job.env, **settings)
    saved = Checkpoint(source)
    if own := saved.tree["subclass"] or next(iter(saved.tree.get("replaced", ())), None):
        raise TypeError(f"{saved.path} was trained with your own {own}: go on with it in Python")
    changes = {name: value for name, value in settings.items() if value != saved.settings[name]}
    return kind.from_checkpoint(saved, job.env if trusts_env else None, **changes)


def fork_values(source: Path) -> dict[str, Any]:
    """A checkpoint's own settings, and the options of any run that it is in."""
    saved = Checkpoint(source)
    config = saved.path.with_name(CONFIG)
    values = read_values(config) if config.is_file() else {}
    known = {"env": saved.tree["env"]["id"] or values.get("env", ""), "algo": saved.algorithm}
    return values | known | {"preset": False, "seeds": 1} | saved.settings
