"""Foresees the steps at which SB3's own callbacks only count, so that they can be taken in bulk."""

import math
import sys
from collections.abc import Iterator
from typing import Any

from stable_baselines3.common import callbacks

from pyacrl.sb3.stock import contrib, is_stock

_FORESEEABLE = (
    callbacks.CallbackList,
    callbacks.CheckpointCallback,
    callbacks.ConvertCallback,
    callbacks.EvalCallback,
    callbacks.EveryNTimesteps,
    callbacks.LogEveryNTimesteps,
    callbacks.ProgressBarCallback,
)
FOREVER = sys.maxsize


def idle_steps(callback: callbacks.BaseCallback) -> int:
    """How many of the coming steps, and rollouts' starts and ends, nothing will look at."""
    return min(map(_idle_steps, _members(callback)))


def skip_steps(callback: callbacks.BaseCallback, steps: int) -> None:
    """Has the effect of that many idle calls of `on_step`, the last of them just now."""
    for each in _members(callback):
        each.n_calls += steps
        each.num_timesteps = each.model.num_timesteps
        if isinstance(each, callbacks.ProgressBarCallback):
            each.pbar.update(steps * each.model.n_envs)


def is_foreseeable(callback: callbacks.BaseCallback) -> bool:
    """If so, it does nothing at the start or the end of a rollout."""
    return all(map(_is_known, _members(callback)))


def _is_known(callback: Any) -> bool:
    return is_stock(callback, [*_FORESEEABLE, *contrib("callbacks", "MaskableEvalCallback")])


def _members(callback: Any) -> Iterator[Any]:
    """Those called at every step. The child of an event is called only when it fires."""
    yield callback
    if type(callback) is callbacks.CallbackList:
        for each in callback.callbacks:
            yield from _members(each)


def _idle_steps(callback: Any) -> int:
    if not _is_known(callback):
        return 0
    match callback:
        case callbacks.ConvertCallback():
            return FOREVER if callback.callback is None else 0
        case callbacks.CheckpointCallback():
            return _until_multiple(callback.n_calls, callback.save_freq)
        case callbacks.EvalCallback() if callback.eval_freq > 0:
            return _until_multiple(callback.n_calls, callback.eval_freq)
        case callbacks.EveryNTimesteps():
            due = callback.last_time_trigger + callback.n_steps - callback.model.num_timesteps
            return max(math.ceil(min(due, FOREVER) / callback.model.n_envs) - 1, 0)
    return FOREVER


def _until_multiple(calls: int, period: float) -> int:
    is_whole = period > 0 and float(period).is_integer()
    return int(period - 1 - calls % period) if is_whole else 0
