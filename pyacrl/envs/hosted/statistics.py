"""The running statistics of Gymnasium's normalising wrappers, which a policy depends on."""

import contextlib
import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

from pyacrl.arrays import to_numpy
from pyacrl.envs.batch import Vector
from pyacrl.envs.hosted.scores import layers
from pyacrl.envs.masks import holds_envs

NAMES = ("obs_rms", "return_rms")  # of NormalizeObservation and NormalizeReward
_WHOLE_GAMES = {"terminal_on_life_loss": False}  # of AtariPreprocessing
_MOMENTS = ("mean", "var", "count")

Statistics = dict[str, list[dict[str, Any]]]


class _Frozen(RunningMeanStd):
    """Setting `update_running_mean` would reach only an outer wrapper."""

    def update(self, x: Any) -> None:
        pass


def moments_of(running: Any) -> dict[str, Any]:
    return {key: np.array(getattr(running, key)) for key in _MOMENTS}


def fill(running: Sequence[Any], saved: Sequence[dict[str, Any]]) -> None:
    """Where there are more wrappers than statistics, these go round again."""
    for each, moments in zip(running, itertools.cycle(saved)):
        vars(each).update({key: to_numpy(moments[key]).copy()[()] for key in _MOMENTS})


def read(envs: Vector) -> Statistics:
    """By name, those of the vector wrappers from the outside in, or else those of each env."""
    return {name: [*map(moments_of, found)] for name in NAMES if (found := find(envs, name))}


def write(envs: Vector, saved: Statistics, kind: type = RunningMeanStd) -> None:
    for name in saved.keys() & NAMES:
        values = [kind() for _ in find(envs, name)]
        fill(values, saved[name])
        _put(envs, name, values)


@contextlib.contextmanager
def frozen(envs: Vector, learnt: Statistics) -> Iterator[None]:
    """Meanwhile `envs` normalise by `learnt`, or else as they do now, and learn nothing."""
    with contextlib.ExitStack() as undo:
        for name in NAMES:
            undo.callback(_put, envs, name, copy.copy(find(envs, name)))
        write(envs, read(envs) | learnt, _Frozen)
        for name, value in _WHOLE_GAMES.items():
            undo.callback(_put, envs, name, old := find(envs, name))
            _put(envs, name, [value] * len(old))
        yield


def name_videos_apart(envs: Vector, suffix: str) -> None:
    """A copy's RecordVideo would write over the first videos of the original's."""
    _put(envs, "name_prefix", [f"{prefix}-{suffix}" for prefix in find(envs, "name_prefix")])


def _holders(envs: Vector, name: str) -> list[Vector]:
    return [layer for layer in [*layers(envs)][:-1] if name in vars(layer)]


def find(envs: Vector, name: str) -> Sequence[Any]:
    """That attribute of each vector wrapper that has it, or else of each env."""
    base: Any = envs.unwrapped
    if holders := _holders(envs, name):
        return [getattr(layer, name) for layer in holders]
    if not holds_envs(base) or not _can_answer(base):
        return ()
    return (*base.get_attr(name),) if all(base.call("has_wrapper_attr", name)) else ()


def _put(envs: Vector, name: str, values: Sequence[Any]) -> None:
    base: Any = envs.unwrapped
    if holders := _holders(envs, name):
        for layer, value in zip(holders, values, strict=True):
            setattr(layer, name, value)
    elif values and _can_answer(base):
        base.set_attr(name, values)


def _can_answer(base: Vector) -> bool:
    workers = getattr(base, "processes", ())
    if getattr(base, "is_stopped", False):
        return False
    return not workers or (not base.closed and all(worker.is_alive() for worker in workers))
