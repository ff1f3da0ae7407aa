"""Minibatches for a recurrent policy: runs of consecutive steps, each with the state before it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from pyacrl.arrays import INT64
from pyacrl.rollout.batch import Batch, Sequences
from pyacrl.rollout.buffer import RolloutBuffer


def is_padded(buffer: RolloutBuffer) -> bool:
    """Whether each env's last sequence is short."""
    return buffer.state_size > 0 and buffer.n_steps % buffer.sequence_length > 0


def sequence_minibatches(
    buffer: RolloutBuffer, batch_size: int | None, encode: bool
) -> Iterator[Batch]:
    """One epoch. A minibatch is as many whole sequences as `batch_size` holds, and at least one."""
    length, envs, place = buffer.sequence_length, buffer.num_envs, buffer.place
    states = buffer.sequence_states.reshape(-1, buffer.state_size)
    size = len(states) if batch_size is None else max(batch_size // length, 1)
    samples = buffer.n_steps * envs
    order = place.empty(len(states), INT64)
    buffer.core.shuffle(buffer.next_epoch(), order)
    library: Any = torch if place.is_gpu else np
    offsets = library.arange(length, device=order.device)[:, None] * envs

    for begin in range(0, len(order), size):
        chosen = order[begin : begin + size]
        wanted = (chosen // envs * (length * envs) + chosen % envs + offsets).reshape(-1)
        rows = wanted.clip(max=samples - 1)  # padding comes last, so it affects no real step
        batch = buffer.gather(rows, -1, 0, len(rows), encode)
        kept = None
        if buffer.has_gaps or is_padded(buffer):
            (kept,) = library.where(buffer.valid.reshape(-1)[rows] & (wanted < samples))
            if not len(kept):
                continue
            batch = Batch(batch.observations, *(x if x is None else x[kept] for x in batch[1:]))
        starts = buffer.episode_starts.reshape(-1)[rows].reshape(length, -1)
        yield batch._replace(sequences=Sequences(states[chosen], starts, kept))
