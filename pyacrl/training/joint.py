"""In a data-parallel job, makes each rank's step that of one process on the joined minibatch."""

import math
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, float64, nn

from pyacrl.rollout.batch import Batch
from pyacrl.rollout.buffer import RolloutBuffer
from pyacrl.rollout.normalizer import merge
from pyacrl.training.fusion import FusedUpdate
from pyacrl.training.optimizer import Loss, Optimizer
from pyacrl.training.ranks import Group


class JointMinibatch:
    def __init__(self, ranks: Group, is_uneven: bool) -> None:
        """`is_uneven`: this rank's number of samples may differ from rollout to rollout."""
        self._ranks, self._is_uneven = ranks, any(ranks.collect("comparing envs", is_uneven))
        self.begin(is_idle=False)

    def begin(self, is_idle: bool) -> None:
        """Call before each update. An idle rank's rollout is all filler steps."""
        self._is_idle, self.weight, self._drawn = is_idle, 1, 0

    def are_all(self, is_fused: bool) -> bool:
        return all(each for (each,) in self._ranks.meet("choosing an engine", is_fused))

    def update_fused(
        self, core: Any, own: Any, plan: FusedUpdate, optimizer: Optimizer, buffer: RolloutBuffer
    ) -> None:
        """The native learner's update, with one sum over the ranks in each minibatch.

        `plan`, and `own` in native form, have this rank's share of a minibatch.
        """
        ranks, gradient, settings = (
            self._ranks,
            optimizer.gradient,
            (optimizer.native_settings, own),
        )
        length = buffer.sequence_length if buffer.state_size else 1
        items = -(-buffer.n_steps // length) * buffer.num_envs
        sums = gradient.new_zeros(
            (-(-items // max(plan.batch_size // length, 1)), 3), dtype=float64
        )
        message = gradient.new_zeros(len(gradient) + len(Loss._fields) - 1)
        weights, terms = message[: len(gradient)], message[len(gradient) :]
        for epoch in range(plan.epochs):
            sums.zero_()
            held = (
                0
                if self._is_idle
                else core.begin_epoch(*settings, buffer.valid_rows(), epoch, sums)
            )
            with ranks.exchange(f"counting {len(sums)} minibatches for {len(gradient)} weights"):
                ranks.add_up(sums)
            for turn, i in enumerate(sums[:, 0].nonzero().flatten().tolist()):
                if i < held:
                    core.differentiate(*settings, i, sums, terms)
                    weights.copy_(gradient)
                else:
                    message.zero_()
                # Only an epoch's first can fail, for want of memory, so the others need no meeting.
                with ranks.exchange(None if turn else "joining a gradient"):
                    ranks.add_up(message)
                gradient.copy_(weights)
                if not core.descend(*settings, i, sums, terms):
                    return

    def in_step(self, own: Iterator[Batch]) -> Iterator[Batch]:
        """A rank that runs out of samples first repeats its last minibatch, with no weight."""
        while self._is_uneven:
            size = 0
            if (fresh := next(own, None)) is not None:
                batch, size = fresh, 0 if self._is_idle else len(fresh.advantages)
            if not any(count for (count,) in self._ranks.meet("drawing a minibatch", size)):
                return
            self.weight, self._drawn = size, self._drawn + 1
            yield batch
        yield from own

    def standardize(self, advantages: Tensor) -> Tensor:
        variance, mean = torch.var_mean(advantages.detach().double(), correction=0)
        count = advantages.numel() if self.weight else 0
        table = self._ranks.meet("standardising", count, *torch.stack([mean, variance]).tolist())
        total, centre, spread = merge(np.array(table)).tolist()
        if total < 2:
            return advantages
        return advantages.sub(centre).div(math.sqrt(spread * total / (total - 1)) + 1e-8)

    def add_up(self, parameters: list[nn.Parameter], gradient: Tensor, loss: Loss) -> Loss:
        """Replaces the gradient and the loss terms by the ranks' own, weighted by their sizes."""
        if self._drawn > 1:
            raise RuntimeError(
                "the ranks hold different numbers of samples (next-step autoreset, or n_steps that "
                "is no multiple of sequence_length), so update() must step after each minibatch"
            )
        self._drawn = 0
        ranks, used = self._ranks, [parameter.grad is not None for parameter in parameters]
        own = torch.cat([gradient, torch.stack(loss[1:]).float()])
        task = f"joining a gradient of {len(gradient)} weights"
        with ranks.exchange(task, self.weight, zlib.crc32(bytes(used))) as table:
            weights, uses = zip(*table, strict=True)
            ranks.add_up(own.mul_(self.weight / sum(weights)) if self.weight else own.zero_())
        if len(set(uses)) > 1:  # a parameter that any rank's samples reached moves on all
            everywhere = zip(*ranks.collect("listing unused weights", used), strict=True)
            for parameter, flags in zip(parameters, everywhere, strict=True):
                if parameter.grad is None and any(flags):
                    parameter.grad = torch.zeros_like(parameter)
        gradient.copy_(own[: len(gradient)])
        return Loss(loss.total, *own[len(gradient) :])
