"""From a checkpoint's tree to the settings and the env of a new agent."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from pyacrl.arrays import parse_device
from pyacrl.checkpoint import container, spaces
from pyacrl.checkpoint.container import Tree
from pyacrl.checkpoint.location import checkpoint_at
from pyacrl.config import CONFIGS
from pyacrl.envs.batch import EnvBatch
from pyacrl.envs.making import make_native
from pyacrl.envs.native.batch import task_of
from pyacrl.envs.native.catalog import env_type
from pyacrl.envs.native.stock import native_settings
from pyacrl.envs.native.vector import NativeVectorEnv
from pyacrl.envs.opening import EnvLike, ready
from pyacrl.files import PathLike
from pyacrl.networks.default import NETWORK_SETTINGS
from pyacrl.training import placement, steering
from pyacrl.training.ranks import job_size, join


def describe_env(batch: EnvBatch, env: EnvLike) -> Tree:
    task = _with_tables(batch.task(), lambda v: np.array(v) if isinstance(v, list) else v)
    return {
        "env": {"name": batch.name, "id": env if isinstance(env, str) else None, "native": task},
        "observation_space": spaces.describe(batch.observation_space),
        "action_space": spaces.describe(batch.action_space),
    }


def task_in(tree: Tree) -> Tree | None:
    """As `EnvBatch.task` gave it."""
    return _with_tables(tree["env"]["native"], lambda v: v.tolist() if hasattr(v, "tolist") else v)


def _with_tables(task: Tree | None, convert: Callable[[Any], Any]) -> Tree | None:
    """A task holds its tables as lists, which compare, and a file holds them as arrays."""
    if task and isinstance(table := task["env_id"], dict):
        return task | {"env_id": {k: convert(v) for k, v in table.items()}}
    if task and _is_library(task):
        keywords = {k: convert(v) for k, v in task["program"]["keywords"].items()}
        return task | {"program": task["program"] | {"keywords": keywords}}
    return task


def _is_library(task: Tree) -> bool:
    return "state_bytes" in (task.get("program") or ())


def require_fit(tree: Tree, batch: EnvBatch, is_masked_as_asked: bool) -> None:
    for role in ("observation", "action"):
        old, new = spaces.rebuild(tree[f"{role}_space"]), getattr(batch, f"{role}_space")
        if spaces.outline(old) != spaces.outline(new):
            raise ValueError(
                f"the checkpoint has the {role} space {old}, but {batch.name} has {new}"
            )
    batch.require_wrappers_for(tree["wrappers"])
    if tree["is_masked"] and not is_masked_as_asked:
        raise ValueError(
            f"the checkpoint was trained with action masks, but {batch.name} gives none: "
            "load it with action_masks=False to do without"
        )


class Checkpoint:
    def __init__(self, path: PathLike, distributed: bool = False) -> None:
        """With `distributed`, rank 0 reads the file for all: it may only just have written it."""
        ranks, found = join(distributed), None
        with ranks.together("load a checkpoint"):
            advice = ": for an agent of each rank's own, pass distributed=False"
            ranks.require_same({"the checkpoint": os.fspath(path)}, advice)
            if ranks.rank == 0:
                found = (
                    (file := checkpoint_at(path)),
                    container.checksum(file),
                    container.read(file),
                )
            found = ranks.collect("sharing a checkpoint", found)[0]
        assert found is not None
        self.path: Path = found[0]
        self.checksum, self.tree = found[1], (tree := found[2])
        self.algorithm: str = tree["algorithm"]
        config = CONFIGS.get(self.algorithm)
        known = {field.name for field in dataclasses.fields(config)} if config else set()
        unknown = [name for name in tree["settings"] if name not in known]
        if unknown:
            raise ValueError(
                f"{path} is from a newer pyacrl ({tree['versions']['pyacrl']}), which knows "
                f"{unknown[0] if config else self.algorithm!r}: upgrade pyacrl"
            )
        # Settings that were added since take their defaults.
        self.config = CONFIGS[self.algorithm](**tree["settings"])
        self.settings = dataclasses.asdict(self.config)

    def require_code(self, policy: nn.Module | None, encoder: nn.Module | None) -> None:
        for name, module in (("policy", policy), ("encoder", encoder)):
            if not isinstance(module, nn.Module | None):
                raise TypeError(f"{name} must be a torch.nn.Module, not {module!r}")
        if policy is None and encoder is None and self.tree["network"] == "own encoder":
            raise TypeError(
                f"{self.path} was saved with an encoder of your own, and a checkpoint holds no "
                "code: in Python, pass a module of the same shape as encoder="
            )
        if policy is None and self.tree["network"] == "own":
            raise TypeError(
                f"{self.path} was saved with a network of your own or a changed one, and a "
                "checkpoint holds no code: in Python, pass a module of the same shape as policy="
            )

    def arguments(self, env: EnvLike | None, policy: nn.Module | None, changes: Tree) -> Tree:
        """For the constructor of an agent that this fits."""
        changes = self.config.with_bounds(changes)
        self.require_code(policy, encoder := changes.pop("encoder", None))
        saved = dict(self.settings)
        if job_size() > 1:  # the card that it names was one rank's
            saved["device"] = saved["device"].partition(":")[0]
        try:
            parse_device(saved["device"])
        except (RuntimeError, ValueError):  # this machine lacks it, or it is "auto" already
            saved["device"] = "auto"
        if env is not None and env != self.tree["env"]["id"] and not callable(env):
            saved["env_kwargs"] = {}  # they were another env's
        settings = dataclasses.asdict(CONFIGS[self.algorithm].from_settings(saved | changes))
        for name in steering.FIXED:
            if settings.get(name) != saved.get(name):
                raise ValueError(f"{name} cannot change: {self.path} has {saved[name]!r}")
        if ready(env) is not None and "num_envs" not in changes:
            del settings["num_envs"]
        kept = {k: v for k, v in settings.items() if policy is None or k not in NETWORK_SETTINGS}
        env = self._env(settings) if env is None else env
        if isinstance(env, NativeVectorEnv) and "env_kwargs" not in changes:
            kept["env_kwargs"] = {}  # which the saved task holds already
        return (
            kept
            | {"env": env, "policy": policy}
            | ({} if encoder is None else {"encoder": encoder})
        )

    def _env(self, settings: Tree) -> EnvLike:
        env_id: str | None = self.tree["env"]["id"]
        task = task_in(self.tree)
        if task is not None and _is_library(task):
            limit, keywords = task["max_episode_steps"], task["program"]["keywords"]
            if env_id and not keywords and limit == (env_type(env_id).max_episode_steps or -1):
                return env_id
            count = join(settings["distributed"]).share("num_envs", settings["num_envs"])
            own = {"max_episode_steps": limit, "threads": settings["threads"]}
            return make_native(task["env_id"], count, **own, **keywords)
        if task is not None and "program" not in task:
            envs = NativeVectorEnv(**task, threads=settings["threads"])
            keywords = settings["env_kwargs"]
            now = native_settings(env_id, keywords) if env_id else None
            is_same = env_id and now is not None and task_of(NativeVectorEnv(env_id, **now)) == task
            if (
                env_id
                and ":" not in env_id.removeprefix("pyacrl:")
                and (is_same or keywords != self.settings["env_kwargs"])
            ):
                return env_id  # the agent puts such envs on whichever device it picks
            device = "cpu" if settings["device"] == "auto" else settings["device"]
            count = join(settings["distributed"]).share("num_envs", settings["num_envs"])
            return envs.sibling(count, device=placement.storage_device(parse_device(device)))
        if env_id is None:
            raise TypeError(
                f"{self.path} was trained on a {self.tree['env']['name']} that was not made from "
                "an id: pass the env (env= in Python, --env to a command)"
            )
        if ":" in env_id:
            raise TypeError(
                f"the env of {self.path}, {env_id!r}, would import a module: if you trust it, "
                "pass that id as the env (env= in Python, --env to a command)"
            )
        return env_id
