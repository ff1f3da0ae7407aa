"""Data-parallel training: each rank steps its own envs, and all take the same optimiser steps."""

import math
import zlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from pyacrl.checkpoint import saving
from pyacrl.rollout.batch import Batch
from pyacrl.rollout.sequences import is_padded
from pyacrl.training.engine import Engine
from pyacrl.training.fusion import Unfusable
from pyacrl.training.loop import Iteration, Loop
from pyacrl.training.optimizer import Loss, Optimizer
from pyacrl.training.ranks import Group

if TYPE_CHECKING:
    from pyacrl.training.agent import Agent

# The report's sums over a rollout. Its other entries come from steps that the ranks took together.
_ROLLOUT_SUMS = (
    *("episodes", "episode_return", "episode_length", "samples"),
    *("returns", "squared_returns", "advantages", "squared_advantages"),
)


class JointOptimizer(Optimizer):
    """Steps down the gradient of the joined minibatch: the ranks' own, weighted by their sizes."""

    def __init__(self, parameters: list[nn.Parameter], agent: "Agent[Any]") -> None:
        super().__init__(parameters, agent.config, agent.buffer)
        self._ranks = cast(Group, agent.ranks)
        self.drawn: list[int] = []  # sizes of the minibatches since the last step, if ranks' differ
        self.weight = 1

    def _measure(self, loss: Loss) -> Tensor:
        if len(self.drawn) > 1:
            raise RuntimeError(
                "the ranks hold different numbers of samples (next-step autoreset, or n_steps that "
                "is no multiple of sequence_length), so update() must step after each minibatch"
            )
        self.drawn.clear()
        ranks, used = self._ranks, [parameter.grad is not None for parameter in self.parameters]
        own = torch.cat([self.gradient, torch.stack(loss[1:]).float()])
        task = f"joining a gradient of {len(self.gradient)} weights"
        with ranks.exchange(task, self.weight, zlib.crc32(bytes(used))) as table:
            weights, uses = zip(*table, strict=True)
            ranks.add_up(own.mul_(self.weight / sum(weights)) if self.weight else own.zero_())
        if len(set(uses)) > 1:  # a parameter that any rank's samples reached moves on all
            everywhere = zip(*ranks.collect("listing unused weights", used), strict=True)
            for parameter, flags in zip(self.parameters, everywhere, strict=True):
                if parameter.grad is None and any(flags):
                    parameter.grad = torch.zeros_like(parameter)
        gradient, terms = own.split([len(self.gradient), len(loss) - 1])
        self.gradient.copy_(gradient)
        return super()._measure(Loss(loss.total, *terms))


class ParallelEngine(Engine):
    optimizer: JointOptimizer

    def __init__(self, agent: "Agent[Any]", env_seed: int) -> None:
        self._ranks = ranks = cast(Group, agent.ranks)
        super().__init__(agent, env_seed)
        config = agent.config
        ranks.require_same(
            {
                "the kind of device": agent.device.type,
                "the kind of storage": agent.buffer.place.name.partition(":")[0],
                "the observation shape": agent.buffer.observation_layout.shape,
            }
        )
        if config.samples_per_step() < config.n_steps * config.num_envs:
            ranks.share("batch_size", config.samples_per_step())
        is_uneven = self.source.has_gaps or is_padded(agent.buffer)
        self._is_uneven = any(ranks.collect("comparing envs", is_uneven))
        self._is_idle = False  # this rank's rollout is all filler steps
        self._copy_first_rank()

    def run(self, loop: Loop) -> None:
        ranks, progress = self._ranks, loop.progress
        loop.is_verbose &= ranks.rank == 0
        with ranks.together("learn"):
            self.streams_by_rank = None
            ranks.require_same({"the step count": progress.steps, "the last step": loop.goal})
            self._copy_first_rank()
            while progress.steps < loop.goal:
                loop.count(self.iterate(progress.steps))
                optimizer = self.optimizer
                verdict = loop.announce(), self.optimizer is not optimizer
                goes_on, is_new = zip(*ranks.meet("ending an iteration", *verdict), strict=True)
                if any(is_new):  # a callback changed the network
                    self._copy_first_rank()
                if not all(goes_on):
                    break
            self.collect_streams()

    def collect_streams(self) -> None:
        """Lets rank 0 save every rank's envs, until they move again, without asking the others."""
        self.streams_by_rank = self._ranks.collect("noting envs", saving.own_streams(self._agent))

    def iterate(self, steps_done: int) -> Iteration:
        own = super().iterate(steps_done)
        table = self._ranks.meet("adding up episodes", *(own.report[x] for x in _ROLLOUT_SUMS))
        sums = dict(zip(_ROLLOUT_SUMS, map(sum, zip(*table, strict=True)), strict=True))
        return own._replace(steps=own.steps * self._ranks.size, report=own.report | sums)

    def minibatches(self, batch_size: int | None) -> Iterator[Batch]:
        own = super().minibatches(batch_size and -(-batch_size // self._ranks.size))
        return self._in_step(own) if self._is_uneven else own

    def standardize(self, advantages: Tensor) -> Tensor:
        variance, mean = torch.var_mean(advantages.detach().double(), correction=0)
        count = advantages.numel() if self.optimizer.weight else 0
        table = self._ranks.meet("standardising", count, *torch.stack([mean, variance]).tolist())
        total, centre, spread = _pooled(torch.tensor(table, dtype=torch.float64)).tolist()
        if total < 2:
            return advantages
        return advantages.sub(centre).div(math.sqrt(spread * total / (total - 1)) + 1e-8)

    def _in_step(self, own: Iterator[Batch]) -> Iterator[Batch]:
        """A rank that runs out of samples first repeats its last minibatch, with no weight."""
        optimizer = self.optimizer
        while True:
            size = 0
            if (fresh := next(own, None)) is not None:
                batch, size = fresh, 0 if self._is_idle else len(fresh.advantages)
            if not any(count for (count,) in self._ranks.meet("drawing a minibatch", size)):
                return
            optimizer.weight = size
            optimizer.drawn.append(size)
            yield batch

    def _finish_rollout(self) -> None:
        buffer = self._agent.buffer
        carries = torch.as_tensor(buffer.arrays["carries"])
        carried = carries.clone()

        def finish() -> None:
            carries.copy_(carried)
            buffer.finish()
            buffer.check()  # before another rank takes anything in

        if buffer.normalizes_rewards:
            self._merge("return_moments", "reward_scale", finish)
        else:
            finish()
        self._is_idle = buffer.has_gaps and not buffer.valid.any()
        if self._is_idle:  # it still needs a minibatch to keep step with
            buffer.valid[0, 0] = True

    def _has_fixed_shape(self) -> bool:
        return False  # a graph would skip the meetings

    def _update(self) -> None:
        agent = self._agent
        self.optimizer.drawn, self.optimizer.weight = [], 1
        super()._update()
        if self._is_idle:
            agent.buffer.valid[0, 0] = False
        if running := list(agent.policy.buffers()):  # such as a batch norm's means
            self._copy(running)

    def _absorb_observations(self) -> None:
        self._merge("observation_moments", "observation_scale", super()._absorb_observations)

    def _merge(self, moments_name: str, scale_name: str, absorb: Callable[[], None]) -> None:
        """Runs `absorb`, which adds this rollout to some moments, as if on every rank's rollout."""
        arrays = self._agent.buffer.arrays
        moments, scale = (torch.as_tensor(arrays[name]) for name in (moments_name, scale_name))
        old_moments, old_scale = moments.clone(), scale.clone()
        try:
            moments.zero_()
            absorb()  # which leaves this rollout's own moments
            with self._ranks.exchange(f"merging {moments_name}"):
                table = self._ranks.gather(moments)
        finally:
            moments.copy_(old_moments)
            scale.copy_(old_scale)
        if table[:, 0].any():
            moments.copy_(_pooled(torch.cat([old_moments.cpu()[None], table])))
        count = moments[0].clone()
        try:
            moments[0] = math.inf  # nothing moves such moments, so only what follows from them is
            absorb()  # worked out again: the scale, and any advantages
        finally:
            moments[0] = count

    def _copy_first_rank(self) -> None:
        agent, optimizer = self._agent, self.optimizer
        moments = optimizer.first_moment, optimizer.second_moment, optimizer.steps
        statistics = saving.statistics_arrays(agent.buffer).values()
        self._copy([*optimizer.parameters, *agent.policy.buffers(), *moments, *statistics])

    def _copy(self, arrays: list[Any]) -> None:
        tensors = [torch.as_tensor(array).detach() for array in arrays]
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors)
        with self._ranks.exchange(f"copying a network's arrays of shapes {shapes}"):
            for tensor in tensors:
                self._ranks.copy_first(tensor)

    def _new_optimizer(self, parameters: list[nn.Parameter]) -> Optimizer:
        return JointOptimizer(parameters, self._agent)

    def _require_stock_update(self) -> None:
        raise Unfusable(f"{self._ranks.size} ranks join their gradients at each step")


def _pooled(table: Tensor) -> Tensor:
    """The moments of all the data, from a row of [count, means, variances] for each part."""
    counts, (means, variances) = table[:, :1], table[:, 1:].chunk(2, dim=1)
    shares = counts / counts.sum()
    mean = (shares * means).sum(0)
    return torch.cat([counts.sum(0), mean, (shares * (variances + (means - mean) ** 2)).sum(0)])
