"""Fills a buffer with one rollout."""

import math

import numpy as np

from pyacrl.arrays import Array
from pyacrl.rollout.actors import Actor, FusedActor
from pyacrl.rollout.buffer import RolloutBuffer
from pyacrl.rollout.sources import NativeSource, Source


def collect(actor: Actor, source: Source, buffer: RolloutBuffer) -> None:
    actor.prepare()
    if isinstance(actor, FusedActor) and isinstance(source, NativeSource):
        actor.mlp.collect(source.envs.core, source.observations, source.final_observations)
        return
    for t in range(buffer.n_steps):
        source.observe(t)
        actor.act(t)
        final = source.step(t)
        if final is not None:  # a time limit is no ending, so the critic prices what was cut off
            actor.values(final, buffer.final_values[t], needed=buffer.truncated[t])
            _spoil_unsound(buffer.final_values[t], final, source, buffer)
    actor.value_last(source.observations)
    _spoil_unsound(buffer.last_values, source.observations, source, buffer)


def _spoil_unsound(
    values: Array, observations: Array, source: Source, buffer: RolloutBuffer
) -> None:
    """The audit never sees these observations, and tanh makes a finite value of an infinite one."""
    dtype = buffer.observation_layout.dtype
    if dtype.kind == "f" and not isinstance(source, NativeSource):
        largest = float(min(np.finfo(dtype).max, np.finfo(np.float32).max))
        values[~(abs(observations) <= largest).reshape(len(values), -1).all(1)] = math.nan
