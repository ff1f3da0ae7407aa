"""The natural policy gradient (Kakade, 2001), by conjugate gradient and with a set KL a step."""

import math

from torch import Tensor

from pyacrl import losses
from pyacrl.config import NPGConfig
from pyacrl.rollout.batch import Batch
from pyacrl.training.agent import Agent
from pyacrl.training.fusion import FusedUpdate
from pyacrl.training.natural import LocalPolicy
from pyacrl.training.optimizer import Loss


class NPG(Agent[NPGConfig]):
    """The natural policy gradient: each update changes the policy by a set KL divergence.

    The actor takes one step on each rollout, and the critic is then fitted by the optimiser. Its
    settings are those of `pyacrl.config.NPGConfig`.
    """

    name = "npg"
    is_capturable = False
    descends_actor = False

    # The actor takes one step along F^-1 g.

    def before_descent(self) -> dict[str, float]:
        config = self.config
        (batch,) = self.minibatches()
        if config.normalize_advantage:
            batch = batch._replace(advantages=losses.standardize(batch.advantages))
        actor = LocalPolicy(self.policy, batch, self.buffer.action_layout, self.engine == "fused")
        self._critic_parameters = actor.other_parameters

        step = actor.natural_step(config.target_kl, config.cg_damping, config.cg_max_steps)
        outcome = None
        try:
            if step is not None:
                outcome = self.take_step(actor, step)
        finally:
            if outcome is None:
                actor.move(None)
        loss, kl = outcome or (actor.loss, 0.0)
        return {"policy_loss": loss, "approx_kl": kl, "entropy": actor.entropy}

    def take_step(self, actor: LocalPolicy, step: Tensor) -> tuple[float, float] | None:
        """Moves the actor and returns its surrogate loss and KL, or None to have it put back."""
        actor.move(step)
        loss, kl = actor.measure()
        return (loss, kl) if math.isfinite(loss + kl) else None

    # Then the critic is fitted, by the parameters that the actor does not use.

    def loss(self, batch: Batch) -> Loss:
        _, values = self.forward(batch)
        value = losses.value_loss(values, batch.returns)
        zero = value.new_zeros(())
        return Loss(value, zero, value, zero, zero, zero)

    def update(self) -> None:
        self.policy.eval()  # running statistics would move the actor too
        for _ in range(self.config.n_critic_updates):
            for batch in self.minibatches(self.config.batch_size):
                loss = self.loss(batch)
                if not loss.total.requires_grad:  # a frozen critic
                    return
                self.optimizer.step(loss, only=self._critic_parameters)

    def fused_update(self) -> FusedUpdate:
        return FusedUpdate(self.config.n_critic_updates, self.config.batch_size, vf_coef=1.0)
