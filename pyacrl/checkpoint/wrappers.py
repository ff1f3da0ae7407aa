"""The running statistics of Gymnasium's normalising wrappers, which a policy depends on."""

import itertools
from typing import Any

import numpy as np
from gymnasium.vector import VectorWrapper

from pyacrl.checkpoint.container import Tree
from pyacrl.envs.hosted.statistics import NAMES, give_each_env, of_each_env
from pyacrl.envs.opening import Vector

_MOMENTS = ("mean", "var", "count")


def describe(envs: Vector) -> Tree:
    """By name, those of the vector wrappers from the outside in, or else those of each env."""
    found = {name: _of_layers(envs, name) or of_each_env(envs, name) for name in NAMES}
    return {
        name: [{key: np.asarray(getattr(each, key)) for key in _MOMENTS} for each in statistics]
        for name, statistics in found.items()
        if statistics
    }


def fill(envs: Vector, saved: Tree) -> None:
    """Where there are more envs than were saved, the statistics go round again."""
    for name in saved.keys() & NAMES:
        of_layers = _of_layers(envs, name)
        present = of_layers or of_each_env(envs, name)
        for statistics, moments in zip(present, itertools.cycle(saved[name])):
            vars(statistics).update({key: moments[key].numpy().copy()[()] for key in _MOMENTS})
        if present and not of_layers:  # a worker process gave a copy
            give_each_env(envs.unwrapped, name, present)


def _of_layers(envs: Vector, name: str) -> tuple[Any, ...]:
    if not isinstance(envs, VectorWrapper):
        return ()
    own = vars(envs).get(name)
    return (*([] if own is None else [own]), *_of_layers(envs.env, name))
