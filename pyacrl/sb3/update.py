"""Runs the fused update over SB3's rollout buffer, on the minibatches that SB3 would draw."""

import math
from typing import Any, NamedTuple

import numpy as np

from pyacrl import native
from pyacrl.rollout.buffer import RolloutBuffer
from pyacrl.sb3.buffer import flatten, sampled
from pyacrl.sb3.learner import Learner
from pyacrl.sb3.network import allow_something
from pyacrl.training.fusion import FusedUpdate


class Terms(NamedTuple):
    """Means over some minibatches."""

    policy_loss: float
    value_loss: float
    entropy: float
    approx_kl: float
    clip_fraction: float


class Outcome(NamedTuple):
    overall: Terms
    last_epoch: Terms
    last_minibatch: Terms
    epochs: int  # begun
    was_stopped: bool


def update(model: Any, learner: Learner, settings: FusedUpdate, clip_range: float) -> Outcome:
    _load(model.rollout_buffer, storage := learner.storage)
    fields = list(native.cpu().REPORT)
    report, stopped = storage.report, fields.index("stopped")
    count = storage.n_steps * storage.num_envs
    learner.begin(settings, model.max_grad_norm, clip_range)
    epochs = 0
    try:
        while epochs < settings.epochs and not report[stopped]:
            epochs += 1
            order, before_epoch = np.random.permutation(count), report.copy()
            for begin in range(0, count, settings.batch_size):
                before_minibatch = report.copy()
                learner.step(order[begin : begin + settings.batch_size])
                if report[stopped]:
                    break
            storage.check()
    finally:
        learner.end(model.max_grad_norm)

    def since(before: Any) -> Terms:
        sums = dict(zip(fields, (report - before).tolist(), strict=True))
        return Terms(*(sums[name] / sums["minibatches"] for name in Terms._fields))

    before_epoch[0] = before_minibatch[0] = 0  # "no fault" is an infinity
    return Outcome(
        since(0), since(before_epoch), since(before_minibatch), epochs, bool(report[stopped])
    )


def _load(buffer: Any, storage: RolloutBuffer) -> None:
    """SB3's buffer is the one that counts, since callbacks may have edited it."""
    if not buffer.full:
        raise RuntimeError("the rollout buffer is not full: collect a rollout before train()")
    if not math.isfinite(buffer.advantages.sum(dtype=np.float64)):
        bad = np.argwhere(~np.isfinite(buffer.rewards))
        what = f"the reward of env {bad[0, 1]} at step {bad[0, 0]}" if len(bad) else "an advantage"
        raise ValueError(f"{what} of the rollout is not finite")
    flatten(buffer)
    storage.discard()
    count = storage.n_steps * storage.num_envs
    for name in sampled(buffer):
        source, target = getattr(buffer, name), getattr(storage, name)
        if name == "observations" and storage.observation_layout.parts:
            source = storage.observation_layout.stored(source, (count,))
        target[:] = source.reshape(target.shape)
    if storage.is_masked:
        taken = storage.actions.reshape(count, -1)
        allow_something(storage.action_masks.reshape(count, -1), storage.action_layout, taken)
