"""Proximal policy optimisation with a clipped surrogate (Schulman et al., 2017)."""

import math

from pyacrl import losses
from pyacrl.config import PPOConfig
from pyacrl.rollout.batch import Batch
from pyacrl.training.agent import Agent
from pyacrl.training.fusion import FusedUpdate
from pyacrl.training.optimizer import Loss


class PPO(Agent[PPOConfig]):
    """Proximal policy optimisation, the algorithm to try first.

    It takes several epochs of minibatch steps on each rollout, and clips the objective so that the
    policy gains nothing by moving far. Its settings are those of `pyacrl.config.PPOConfig`.
    """

    name = "ppo"

    def loss(self, batch: Batch) -> Loss:
        config, clip_range = self.config, self.optimizer.clip_range
        distribution, values = self.forward(batch)
        log_probs = distribution.log_prob(batch.actions)
        advantages = batch.advantages
        if config.normalize_advantage:
            advantages = self.standardize(advantages)

        policy = losses.clipped_surrogate_loss(log_probs, batch.log_probs, advantages, clip_range)
        value = losses.value_loss(values, batch.returns, batch.values, config.clip_range_vf)
        entropy = distribution.entropy().mean()
        total = policy + config.vf_coef * value
        if config.ent_coef:
            total = total - self.optimizer.ent_coef * entropy

        kl = losses.approx_kl(log_probs.detach(), batch.log_probs)
        clipped = losses.clip_fraction(log_probs, batch.log_probs, clip_range)
        return Loss(total, policy, value, entropy, kl, clipped)

    def update(self) -> None:
        for _ in range(self.config.n_epochs):
            for batch in self.minibatches(self.config.batch_size):
                if not self.optimizer.step(self.run_loss(batch), self._kl_limit()):
                    return

    def fused_update(self) -> FusedUpdate:
        config = self.config
        return FusedUpdate(
            epochs=config.n_epochs,
            batch_size=config.batch_size,
            kl_limit=self._kl_limit(),
            use_ratio=True,
            normalize_advantage=config.normalize_advantage,
            clip_range_vf=config.clip_range_vf or math.inf,
            ent_coef=config.ent_coef,
            vf_coef=config.vf_coef,
        )

    def scheduled_clip_range(self) -> float:
        return self.scheduled("clip_range")

    def _kl_limit(self) -> float:
        config = self.config
        return math.inf if config.is_adaptive else 1.5 * (config.target_kl or math.inf)
