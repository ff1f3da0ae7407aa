"""Gathers all that a run needs to go on."""

import contextlib
import dataclasses
import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from pyacrl.arrays import to_numpy
from pyacrl.checkpoint import container, spaces, wrappers
from pyacrl.checkpoint.container import Tree
from pyacrl.envs import NativeVectorEnv
from pyacrl.envs.opening import env_name
from pyacrl.rollout.buffer import _NORMALIZATION, RolloutBuffer
from pyacrl.rollout.sources import NativeSource
from pyacrl.training.episodes import EpisodeEngine
from pyacrl.versions import versions

if TYPE_CHECKING:
    from pyacrl.training.agent import Agent

_NOT_OF_THE_TASK = ("num_envs", "device", "threads", "render_mode", "autoreset_mode")


def snapshot(agent: "Agent[Any]") -> bytes:
    """The checkpoint's bytes."""
    agent._engine.refresh()  # so that the optimiser is that of the present parameters
    weights = agent.policy.state_dict()
    for name, value in weights.items():
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"the policy's state {name} must be a tensor to be saved")
    is_stock = type(agent).__module__.startswith("pyacrl.")
    tree = {
        "versions": versions(),
        "algorithm": agent.name,
        "subclass": None if is_stock else type(agent).__name__,
        "settings": dataclasses.asdict(agent.config),
        "env": _env(agent),
        "observation_space": spaces.describe(agent.envs.single_observation_space),
        "action_space": spaces.describe(agent.envs.single_action_space),
        "is_masked": agent.buffer.is_masked,
        "network": "default" if agent._default_layers == repr(agent.policy) else "own",
        "policy": dict(weights),
        "optimizer": optimizer_arrays(agent),
        "statistics": statistics_arrays(agent.buffer),
        "wrappers": wrappers.describe(agent.envs),
        "random": {
            "keys": key_arrays(agent),
            "predict": agent._predict_random.bit_generator.state,
        },
        "episodes": _episodes_under_way(agent) if agent.ranks.size == 1 else None,
        "ranks": agent._engine.streams_by_rank,
        "progress": _progress(agent),
    }
    workers = getattr(agent._engine, "workers", None)  # they run on during a callback
    with workers[0]._statistics if workers else contextlib.nullcontext():
        return container.encode(tree)


# These give the live arrays, so that loading fills the very ones that saving reads.


def optimizer_arrays(agent: "Agent[Any]") -> Tree:
    optimizer = agent.optimizer
    arrays, views = {"steps": optimizer.steps}, optimizer.native_views()
    for name, parameter in agent.policy.named_parameters():
        arrays[f"first_moment/{name}"], arrays[f"second_moment/{name}"] = views[parameter][2:]
    return arrays


def statistics_arrays(buffer: RolloutBuffer) -> Tree:
    return {name: buffer.arrays[name] for name in _NORMALIZATION if name in buffer.arrays}


def key_arrays(agent: "Agent[Any]") -> Tree:
    keys = {"rollout": agent.buffer.arrays["key"]}
    if isinstance(agent._engine, EpisodeEngine):
        keys["leg"] = agent._engine.leg.arrays["key"]
    return keys


def episode_arrays(agent: "Agent[Any]") -> Tree:
    return {"observations": agent._engine.source.observations} | agent.buffer.carried


def own_streams(agent: "Agent[Any]") -> Tree:
    """A copy, on the host, of what differs between the ranks of a data-parallel job."""

    def copy(node: Any) -> Any:
        if isinstance(node, dict):
            return {name: copy(each) for name, each in node.items()}
        return to_numpy(node).copy() if hasattr(node, "shape") else node

    return {"keys": copy(key_arrays(agent)), "episodes": copy(_episodes_under_way(agent))}


def task_of(envs: NativeVectorEnv) -> Tree:
    return {key: value for key, value in envs.settings().items() if key not in _NOT_OF_THE_TASK}


def _env(agent: "Agent[Any]") -> Tree:
    task = task_of(agent.envs) if type(agent.envs) is NativeVectorEnv else None
    if task and isinstance(table := task["env_id"], dict):
        task["env_id"] = {k: np.array(v) if isinstance(v, list) else v for k, v in table.items()}
    env_id = agent._env if isinstance(agent._env, str) else None
    return {"name": env_name(agent.envs), "id": env_id, "native": task}


def _episodes_under_way(agent: "Agent[Any]") -> Tree | None:
    """None where the envs' state is out of reach, or they have not started."""
    cursor = agent._engine.cursor
    if not isinstance(cursor.source, NativeSource) or cursor.seed is not None:
        return None
    return {
        "is_in_step": cursor.is_in_step,
        "envs": cursor.source.envs.get_state(),
        "rollout": episode_arrays(agent),
    }


def _progress(agent: "Agent[Any]") -> Tree:
    tracker, metrics = agent._progress.tracker, agent.metrics
    return {
        "steps": agent.num_timesteps,
        "episodes": tracker._episodes,
        "window": np.array(tracker._window, np.float64).reshape(-1, 3),
        "means": np.array(tracker._means),
        "metrics": metrics
        and {k: v if math.isfinite(v) else None for k, v in metrics._asdict().items()},
    }
