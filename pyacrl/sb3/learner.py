"""Our learner, on SB3's rollout buffer and the minibatches that SB3 would draw from it."""

import math
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from pyacrl import native
from pyacrl.algorithms.a2c import A2C
from pyacrl.algorithms.ppo import PPO
from pyacrl.arrays import Array
from pyacrl.rollout.batch import Batch
from pyacrl.sb3.buffer import SAMPLED, each_array, flatten
from pyacrl.sb3.network import CONFIG, PolicyNetwork, allow_something
from pyacrl.sb3.optimizer import PolicyOptimizer
from pyacrl.training.fusion import FusedUpdate
from pyacrl.training.learner import Learner, no_preparation
from pyacrl.training.optimizer import Loss
from pyacrl.training.ranks import Ranks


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


class PolicyLearner(Learner):
    """It is its own algorithm: our PPO's or A2C's loss, with the model's settings as `config`."""

    optimizer_class = PolicyOptimizer
    optimizer: PolicyOptimizer
    network: PolicyNetwork
    is_capturable, descends_actor, before_descent = False, True, no_preparation

    def __init__(self, network: PolicyNetwork) -> None:
        self.config, self.is_fused = FusedUpdate(1), False
        parts = CONFIG, network, network.storage, False, Ranks()
        super().__init__(cast(Any, self), *parts, say=lambda *_: None)

    def take_optimizer(self) -> str | None:
        """Call before `train`. Returns why that will not be fused, if it will not."""
        obstacle = self.optimizer.take(self.network.policy.optimizer)
        reason = self.unfused_because or obstacle or self.optimizer.hold_state()
        self.is_fused = reason is None
        return reason

    def train(
        self, source: Any, settings: FusedUpdate, max_grad_norm: float, clip_range: float
    ) -> Outcome:
        self.config = settings
        self._load(source)
        if not self.is_fused:
            if settings.clip_range_vf == math.inf:
                self.config = settings._replace(clip_range_vf=cast(Any, None))
            with self.optimizer.by_torch(max_grad_norm, clip_range, settings.ent_coef):
                return self.update(source)
        with self.optimizer.fused(max_grad_norm, clip_range):
            self._settings = self._fused_settings()
            self.network.prepare()
            try:
                return self.update(source)
            finally:
                for own, twin in self.network.twins:
                    own.copy_(twin)

    def update(self, source: Any) -> Outcome:
        buffer, size, fields = self.buffer, self.config.batch_size, list(native.cpu().REPORT)
        report, stopped, epochs = buffer.report, fields.index("stopped"), 0
        before_epoch = before_minibatch = report.copy()
        while epochs < self.config.epochs and not report[stopped]:
            epochs += 1
            order, before_epoch = np.random.permutation(buffer.values.size), report.copy()
            for begin in range(0, len(order), size):
                before_minibatch = report.copy()
                self._step(source, order[begin : begin + size])
                if report[stopped] or report[0] < math.inf:
                    break
            buffer.check()

        def since(before: Any) -> Terms:
            sums = dict(zip(fields, (report - before).tolist(), strict=True))
            return Terms(*(sums[name] / sums["minibatches"] for name in Terms._fields))

        before_epoch[0] = before_minibatch[0] = 0  # "no fault" is an infinity
        return Outcome(
            since(0), since(before_epoch), since(before_minibatch), epochs, bool(report[stopped])
        )

    def fused_update(self) -> FusedUpdate:
        return self.config._replace(epochs=1)  # given as a whole epoch, rows keep their order

    def forward(self, batch: Batch) -> tuple[Any, Tensor]:
        return self.network.evaluate(batch)

    def loss(self, batch: Batch) -> Loss:
        kind: Any = PPO if self.config.use_ratio else A2C
        return cast(Loss, kind.loss(self, batch))

    def run_loss(self, batch: Batch) -> Loss:
        return self.loss(batch)

    def _step(self, source: Any, rows: Array) -> None:
        if not self.is_fused:
            batch = self.buffer.gather(rows, -1, 0, len(rows), False).to("cpu")
            batch = batch._replace(observations=each_array(lambda x: x[rows], source.observations))
            if self.buffer.is_masked and self.network.own_methods:
                batch = batch._replace(action_masks=torch.from_numpy(source.action_masks[rows]))
            self.optimizer.step(self.run_loss(batch), self.config.kl_limit)
            return
        core, settings = self._core(), (self.optimizer.native_settings, self._settings)
        if not self.network.held_still:
            core.update(*settings, rows)
            return
        sums, terms = np.zeros((1, 3)), np.zeros(5, np.float32)
        core.begin_epoch(*settings, rows, 0, sums)
        core.differentiate(*settings, 0, sums, terms)
        for gradient in self.network.held_still:
            gradient[...] = 0
        core.descend(*settings, 0, sums, terms)

    def _load(self, source: Any) -> None:
        """SB3's buffer is the one that counts, since callbacks may have edited it."""
        if not source.full:
            raise RuntimeError("the rollout buffer is not full: collect a rollout before train()")
        if not math.isfinite(source.advantages.sum(dtype=np.float64)):
            bad = np.argwhere(~np.isfinite(source.rewards))
            what = (
                "the reward of env {1} at step {0}".format(*bad[0]) if len(bad) else "an advantage"
            )
            raise ValueError(f"{what} of the rollout is not finite")
        flatten(source)
        (buffer := self.buffer).discard()
        count = buffer.values.size
        for name in SAMPLED[not self.is_fused :] + ("action_masks",) * buffer.is_masked:
            given, target = getattr(source, name), getattr(buffer, name)
            if name == "observations" and buffer.observation_layout.parts:
                given = self.network.stored(given, count)
            target[:] = given.reshape(target.shape)
        if buffer.is_masked:
            taken = buffer.actions.reshape(count, -1)
            allow_something(buffer.action_masks.reshape(count, -1), buffer.action_layout, taken)
