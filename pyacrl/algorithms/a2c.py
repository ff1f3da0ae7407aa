"""Advantage actor-critic (Mnih et al., 2016), with synchronous envs."""

from pyacrl import losses
from pyacrl.config import ActorCriticConfig
from pyacrl.rollout.batch import Batch
from pyacrl.training.agent import Agent
from pyacrl.training.fusion import FusedUpdate
from pyacrl.training.optimizer import Loss


class A2C(Agent[ActorCriticConfig]):
    """Advantage actor-critic: one gradient step on each short rollout.

    It does the least work for each env step, and so suits cheap envs. Its settings are those of
    `pyacrl.config.A2CConfig`.
    """

    name = "a2c"

    def loss(self, batch: Batch) -> Loss:
        config = self.config
        distribution, values = self.forward(batch)
        log_probs = distribution.log_prob(batch.actions)
        advantages = batch.advantages
        if config.normalize_advantage:
            advantages = self.standardize(advantages)

        policy = losses.policy_gradient_loss(log_probs, advantages)
        value = losses.value_loss(values, batch.returns)
        entropy = distribution.entropy().mean()
        total = policy + config.vf_coef * value
        if config.ent_coef:
            total = total - self.optimizer.ent_coef * entropy

        kl = losses.approx_kl(log_probs.detach(), batch.log_probs)
        return Loss(total, policy, value, entropy, kl, clip_fraction=kl.new_zeros(()))

    def update(self) -> None:
        for whole_rollout in self.minibatches():
            self.optimizer.step(self.run_loss(whole_rollout))

    def fused_update(self) -> FusedUpdate:
        config = self.config
        return FusedUpdate(
            epochs=1,
            normalize_advantage=config.normalize_advantage,
            ent_coef=config.ent_coef,
            vf_coef=config.vf_coef,
        )
