"""Holds the running statistics of Gymnasium's normalising wrappers still."""

import contextlib
import copy
import itertools
from collections.abc import Iterator
from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

Vector = VectorEnv[Any, Any, Any]
NAMES = ("obs_rms", "return_rms")  # of NormalizeObservation and NormalizeReward


class _Frozen:
    """Stands in for a RunningMeanStd. `update_running_mean` would reach only an outer wrapper."""

    def __init__(self, statistics: Any) -> None:
        vars(self).update(copy.deepcopy(vars(statistics)))

    def update(self, _: Any) -> None:
        pass


@contextlib.contextmanager
def frozen_statistics(envs: Vector, learnt_by: Vector) -> Iterator[None]:
    """Meanwhile `envs` normalise as the envs of `learnt_by` do now, and learn nothing."""
    with contextlib.ExitStack() as undo:
        for name in NAMES:
            layer = envs
            while isinstance(layer, VectorWrapper):
                if (own := vars(layer).get(name)) is not None:
                    undo.callback(setattr, layer, name, own)
                    setattr(layer, name, _Frozen(own))
                layer = layer.env
            if (owned := of_each_env(layer, name)) and (learnt := of_each_env(learnt_by, name)):
                undo.callback(give_each_env, layer, name, owned)
                give_each_env(layer, name, tuple(map(_Frozen, learnt)))
        yield


def of_each_env(envs: Vector, name: str) -> tuple[Any, ...]:
    base = envs.unwrapped
    if not isinstance(base, SyncVectorEnv | AsyncVectorEnv) or not _can_answer(base):
        return ()
    return base.get_attr(name) if all(base.call("has_wrapper_attr", name)) else ()


def give_each_env(base: Any, name: str, values: tuple[Any, ...]) -> None:
    if _can_answer(base):
        base.set_attr(name, list(itertools.islice(itertools.cycle(values), base.num_envs)))


def _can_answer(base: Vector) -> bool:
    workers = getattr(base, "processes", ())
    return not workers or (not base.closed and all(worker.is_alive() for worker in workers))
