"""The Monte Carlo policy gradient (Williams, 1992): whole episodes, and no critic."""

import math

from pyacrl import losses
from pyacrl.algorithms.weights import weigh_steps
from pyacrl.config import REINFORCEConfig
from pyacrl.rollout.batch import Batch
from pyacrl.training.agent import Agent
from pyacrl.training.fusion import FusedUpdate
from pyacrl.training.optimizer import Loss


class REINFORCE(Agent[REINFORCEConfig]):
    """The Monte Carlo policy gradient: one step on each batch of whole episodes, with no critic.

    Its settings are those of `pyacrl.config.REINFORCEConfig`.
    """

    name = "reinforce"
    is_capturable = False

    def before_descent(self) -> dict[str, float]:
        weigh_steps(self.buffer, self.config)
        return {"value_loss": math.nan, "explained_variance": math.nan}

    def loss(self, batch: Batch) -> Loss:
        distribution, _ = self.forward(batch)
        log_probs = distribution.log_prob(batch.actions)
        weights = batch.advantages
        if self.config.normalize_advantage:
            weights = losses.standardize(weights)

        policy = losses.policy_gradient_loss(log_probs, weights)
        entropy = distribution.entropy().mean()
        total = policy - self.optimizer.ent_coef * entropy

        zero = total.new_zeros(())
        return Loss(total, policy, zero, entropy, approx_kl=zero, clip_fraction=zero)

    def update(self) -> None:
        for episodes in self.minibatches():
            self.optimizer.step(self.run_loss(episodes))

    def fused_update(self) -> FusedUpdate:
        config = self.config
        return FusedUpdate(
            epochs=1, normalize_advantage=config.normalize_advantage, ent_coef=config.ent_coef
        )
