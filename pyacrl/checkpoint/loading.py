"""Builds an agent afresh from a checkpoint's settings, then fills in its state."""

import dataclasses
import logging
import math
import os
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import nn

import pyacrl
from pyacrl import checks
from pyacrl.arrays import parse_device
from pyacrl.checkpoint import container, saving, spaces, wrappers
from pyacrl.checkpoint.container import Tree
from pyacrl.config import CONFIGS
from pyacrl.envs import NativeVectorEnv
from pyacrl.envs.opening import EnvLike, env_name
from pyacrl.files import PathLike
from pyacrl.networks.default import NETWORK_SETTINGS
from pyacrl.rollout.sources import NativeSource
from pyacrl.runs.folder import checkpoint_at
from pyacrl.spaces import action_layout
from pyacrl.training import placement
from pyacrl.training.agent import Agent
from pyacrl.training.metrics import Metrics
from pyacrl.training.parallel import ParallelEngine
from pyacrl.training.ranks import Ranks, job_size, join
from pyacrl.training.workers import AsyncEngine

# The saved arrays mean something only under these settings.
_FIXED = (*NETWORK_SETTINGS, "normalize", "optimizer")


def load(
    path: PathLike, env: EnvLike | None = None, *, policy: nn.Module | None = None, **changes: Any
) -> Agent[Any]:
    """The agent in a checkpoint, or a run folder's latest. Keywords change its settings.

    `env` is needed where the env had no id, and `policy` where the module was your own.
    """
    saved = Checkpoint(path, join(changes.setdefault("distributed", True)))
    if subclass := saved.tree["subclass"]:
        raise TypeError(
            f"{path} was saved by the class {subclass}: call {subclass}.load(), "
            f"or {saved.trainer.__name__}.load() to do without what that class changes"
        )
    return saved.restore(saved.trainer, env, policy, changes)


class _StandIn(gymnasium.Env[Any, Any]):
    """Enough of an env to build an agent on. It cannot be played."""

    def __init__(self, observed: spaces.Space, acted: spaces.Space, is_masked: bool) -> None:
        self.observation_space, self.action_space = observed, acted
        self._info = {"action_mask": np.ones(action_layout(acted).choices)} if is_masked else {}

    def reset(self, **_: Any) -> tuple[Any, Tree]:
        return self.observation_space.sample(), self._info


class Checkpoint:
    def __init__(self, path: PathLike, ranks: Ranks | None = None) -> None:
        """With `ranks`, rank 0 reads the file for them all: it may only just have written it."""
        ranks, found = ranks or Ranks(), None
        with ranks.together("load a checkpoint"):
            advice = ": for an agent of each rank's own, pass distributed=False"
            ranks.require_same({"the checkpoint": os.fspath(path)}, advice)
            if ranks.rank == 0:
                found = (file := checkpoint_at(path)), container.read(file)
            found = ranks.collect("sharing a checkpoint", found)[0]
        assert found is not None
        self.path: Path = found[0]
        self.tree = tree = found[1]
        config = CONFIGS.get(tree["algorithm"])
        known = {field.name for field in dataclasses.fields(config)} if config else set()
        unknown = [name for name in tree["settings"] if name not in known]
        if unknown:
            raise ValueError(
                f"{path} is from a newer pyacrl ({tree['versions']['pyacrl']}), which knows "
                f"{unknown[0] if config else tree['algorithm']!r}: upgrade pyacrl"
            )
        # Settings that were added since take their defaults.
        self.settings = dataclasses.asdict(CONFIGS[tree["algorithm"]](**tree["settings"]))
        self.trainer: type[Agent[Any]] = getattr(pyacrl, tree["algorithm"].upper())
        self.spaces = [spaces.rebuild(tree[f"{role}_space"]) for role in ("observation", "action")]
        self._task = task = tree["env"]["native"]
        if task and isinstance(table := task["env_id"], dict):
            task["env_id"] = {k: v.tolist() if torch.is_tensor(v) else v for k, v in table.items()}

    def restore(
        self,
        trainer: type[Agent[Any]],
        env: EnvLike | None,
        policy: nn.Module | None,
        changes: Tree,
    ) -> Agent[Any]:
        if trainer.name != self.trainer.name:
            raise TypeError(f"{self.path} holds {self.trainer.__name__}, not {trainer.__name__}")
        if policy is None and self.tree["network"] != "default":
            raise TypeError(
                f"{self.path} was saved with a network of your own, and a checkpoint holds no "
                "code: in Python, pass load() a module of the same shape as policy="
            )
        settings = self._settings(env, policy, changes)
        agent = trainer(self._env(settings) if env is None else env, policy=policy, **settings)
        try:
            self._fill(agent)
        except BaseException:
            agent.close()
            raise
        return agent

    def player(self, env: EnvLike | None) -> Agent[Any]:
        """The agent with the least that it needs to act, however large its training was."""
        least = {"num_envs": 1, "num_workers": 1, "device": "auto", "engine": "auto", "verbose": 0}
        least["distributed"] = False
        if callable(env):  # only an id can come from EnvPool
            least["vectorization_mode"] = "auto"
        changes = {name: value for name, value in least.items() if name in self.settings}
        return self.restore(self.trainer, env, None, changes)

    def stand_in_env(self) -> gymnasium.Env[Any, Any]:
        return _StandIn(self.spaces[0], self.spaces[1], self.tree["is_masked"])

    def path_with(self, suffix: str) -> Path:
        return self.path.with_name(self.path.name.removesuffix(".safetensors") + suffix)

    def _settings(self, env: EnvLike | None, policy: nn.Module | None, changes: Tree) -> Tree:
        config = CONFIGS[self.trainer.name]
        saved = dict(self.settings)
        if job_size() > 1:  # the card that it names was one rank's
            saved["device"] = saved["device"].partition(":")[0]
        try:
            parse_device(saved["device"])
        except (RuntimeError, ValueError):  # this machine lacks it, or it is "auto" already
            saved["device"] = "auto"
        settings = dataclasses.asdict(config.from_settings(saved | changes))
        for name in _FIXED:
            if settings.get(name) != saved.get(name):
                raise ValueError(f"{name} cannot change: {self.path} has {saved[name]!r}")
        if isinstance(env, VectorEnv) and "num_envs" not in changes:
            del settings["num_envs"]
        return {k: v for k, v in settings.items() if policy is None or k not in NETWORK_SETTINGS}

    def _env(self, settings: Tree) -> EnvLike:
        env_id: str | None = self.tree["env"]["id"]
        if self._task is not None:
            envs = NativeVectorEnv(**self._task, threads=settings["threads"])
            if env_id and saving.task_of(NativeVectorEnv(env_id)) == self._task:
                return env_id  # the agent puts such envs on whichever device it picks
            device = "cpu" if settings["device"] == "auto" else settings["device"]
            storage = placement.storage_device(parse_device(device))
            count = join(settings["distributed"]).share("num_envs", settings["num_envs"])
            return envs.sibling(count, device=storage)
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

    def _fill(self, agent: Agent[Any]) -> None:
        tree, envs = self.tree, agent.envs
        present = envs.single_observation_space, envs.single_action_space
        for role, old, new in zip(("observation", "action"), self.spaces, present, strict=True):
            if spaces.outline(old) != spaces.outline(new):
                raise ValueError(
                    f"{self.path} has the {role} space {old}, but {env_name(envs)} has {new}"
                )
        if tree["is_masked"] and agent.config.action_masks and not agent.buffer.is_masked:
            raise ValueError(
                f"{self.path} was trained with action masks, but {env_name(envs)} gives none: "
                "load it with action_masks=False to do without"
            )
        self._require_fit(agent.policy.state_dict(), tree["policy"])
        self._copy(saving.optimizer_arrays(agent), tree["optimizer"])
        self._copy(saving.statistics_arrays(agent.buffer), tree["statistics"])
        agent.policy.load_state_dict(tree["policy"])
        _fill_progress(agent, tree["progress"])

        has_same_seed = agent.config.seed == tree["settings"]["seed"]
        own = self._streams_of(agent.ranks)
        if has_same_seed:
            self._copy(saving.key_arrays(agent), own["keys"])
            agent._predict_random.bit_generator.state = tree["random"]["predict"]
        if not (has_same_seed and self._continue_episodes(agent, own)) and agent.num_timesteps:
            _start_new_streams(agent)
        if isinstance(agent._engine, ParallelEngine):
            agent._engine.collect_streams()
        self._fill_wrappers(agent)

    def _fill_wrappers(self, agent: Agent[Any]) -> None:
        saved = self.tree["wrappers"]
        for holder in getattr(agent._engine, "workers", None) or [agent]:
            wrappers.fill(holder.envs, saved)
        if ("obs_rms" in saved) != ("obs_rms" in wrappers.describe(agent.envs)):
            had, has = ("the", "no such") if "obs_rms" in saved else ("no", "such a")
            agent.say(
                f"{self.path} holds {had} statistics of a NormalizeObservation wrapper, and there "
                f"is {has} wrapper here: the policy may get observations unlike those it knows",
                logging.WARNING,
            )

    def _streams_of(self, ranks: Ranks) -> Tree:
        """Episodes go on only under as many ranks as played them."""
        tree = self.tree
        if len(tree.get("ranks") or ()) == ranks.size:
            return dict(tree["ranks"][ranks.rank])
        keys = {name: key ^ ranks.rank for name, key in tree["random"]["keys"].items()}
        return {"keys": keys, "episodes": tree["episodes"] if ranks.size == 1 else None}

    def _continue_episodes(self, agent: Agent[Any], own: Tree) -> bool:
        episodes, cursor = own["episodes"], agent._engine.cursor
        if (
            episodes is None
            or not isinstance(cursor.source, NativeSource)
            or saving.task_of(cursor.source.envs) != self._task
            or agent.config.num_envs != self.tree["settings"]["num_envs"]
        ):
            return False
        cursor.source.envs.set_state(episodes["envs"])
        self._copy(saving.episode_arrays(agent), episodes["rollout"])
        cursor.seed, cursor.is_in_step = None, episodes["is_in_step"]
        return True

    def _copy(self, live: Tree, saved: Tree) -> None:
        self._require_fit(live, saved)
        for name, array in live.items():
            torch.as_tensor(array).copy_(saved[name])

    def _require_fit(self, live: Tree, saved: Tree) -> None:
        for name in live | saved:
            has, had = (
                f"shape {tuple(each[name].shape)}" if name in each else "no place"
                for each in (live, saved)
            )
            if has != had:
                raise ValueError(f"{name} has {had} in {self.path}, but {has} in this agent")


def _fill_progress(agent: Agent[Any], saved: Tree) -> None:
    progress, tracker = agent._progress, agent._progress.tracker
    progress.steps = checks.integer("the step count", saved["steps"], 0, math.inf)
    tracker._episodes, tracker._means = saved["episodes"], tuple(saved["means"].tolist())
    tracker._window.extend(map(tuple, saved["window"].tolist()))
    if saved["metrics"] is not None:
        known = {name: value for name, value in saved["metrics"].items() if value is not None}
        progress.metrics = Metrics(*(known.get(name, math.nan) for name in Metrics._fields))


def _start_new_streams(agent: Agent[Any]) -> None:
    """For envs that must start again: the run's own seed would replay its first episodes."""
    engine = agent._engine
    random = np.random.default_rng([agent.config.seed, agent.num_timesteps])
    engine.cursor.seed = int(random.integers(2**30)) + agent.ranks.rank * agent.envs.num_envs
    if isinstance(engine, AsyncEngine):
        engine._hire()
        for worker in engine.workers:
            seeds = random.integers(2**30, size=2).tolist()
            worker.cursor.seed, worker.buffer.arrays["key"][0] = seeds
