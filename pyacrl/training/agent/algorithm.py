"""What an algorithm defines, and the building blocks that it is written with."""

import math
from collections.abc import Iterator

from torch import Tensor

from pyacrl.networks.distributions import Distribution
from pyacrl.rollout.batch import Batch
from pyacrl.training.agent.base import AgentBase, ConfigType
from pyacrl.training.fusion import FusedUpdate
from pyacrl.training.learner import no_preparation
from pyacrl.training.optimizer import Loss


class AlgorithmMethods(AgentBase[ConfigType]):
    # What an algorithm defines.

    def loss(self, batch: Batch) -> Loss:
        """Computes the loss of one minibatch. Override it to change what is minimised.

        An agent whose `loss` is overridden runs its update by autograd.

        Args:
            batch: The minibatch, as tensors on the agent's device.

        Returns:
            The `total` to minimise, and the terms to report in the metrics.
        """
        raise NotImplementedError

    before_descent = no_preparation
    """A method that runs between a rollout and its update, on either engine.

    It takes no arguments, and returns a dict, which may be empty. Any field of `Metrics` that the
    dict names is reported with that value. VPG sets the weights of its steps here.
    """

    def update(self) -> None:
        """Learns from the rollout in the buffer. Override it to change how the steps are taken.

        The usual body calls `self.optimizer.step(self.run_loss(batch))` for each batch of
        `self.minibatches(size)`.
        """
        raise NotImplementedError

    def fused_update(self) -> FusedUpdate:
        """Describes the same update as settings of the fused engine's loss.

        A subclass that overrides `loss` or `update` can leave this alone: it then runs by autograd.
        """
        raise NotImplementedError

    def scheduled_clip_range(self) -> float:
        """Gives the clip range of the next update, which is infinite unless the algorithm clips."""
        return math.inf

    # What an algorithm builds on.

    def scheduled(self, name: str, steps: int | None = None) -> float:
        """Gives the value of a setting that has a schedule.

        Args:
            name: `"learning_rate"`, `"ent_coef"` or `"clip_range"`.
            steps: The step count to give it for. By default, the present one.
        """
        progress, config = self._progress, self._config
        steps = progress.steps if steps is None else steps
        value = config.scheduled(name, steps, progress.schedule_starts.get(name, 0))
        if name != "learning_rate" or not (config.warmup_steps or progress.adapted_rate):
            return value
        floor, ceiling = config.rate_bounds()
        value = min(max(progress.adapted_rate or value, floor), ceiling)
        warmth = self._warmth(steps)
        return value if warmth == 1 else floor + (value - floor) * warmth

    def adapts_rate(self, steps: int) -> bool:
        """Tells whether the update after that many env steps adapts its own learning rate."""
        return self._config.is_adaptive and self._warmth(steps) == 1

    def forward(self, batch: Batch) -> tuple[Distribution, Tensor]:
        """Runs the network on a minibatch, for use in a `loss`.

        Args:
            batch: A minibatch from `minibatches`.

        Returns:
            The distribution of actions, with any masks applied, and the critic's values. The
                distribution has `log_prob(actions)` and `entropy()`.
        """
        network, sequences = self.trainer.current.learner.network, batch.sequences
        memory = None if sequences is None else (sequences.state, sequences.starts)
        outputs = network.forward(batch.observations, memory)
        if sequences is not None and sequences.kept is not None:
            outputs = outputs.select(sequences.kept)
        return outputs.distribution(network.actions, batch.action_masks), outputs.values

    def run_loss(self, batch: Batch) -> Loss:
        """Calls `loss`, through `torch.compile` if the agent has `compile=True`."""
        return self._run_loss(self, batch)

    def minibatches(self, batch_size: int | None = None) -> Iterator[Batch]:
        """Goes once through the rollout in shuffled minibatches, for use in an `update`.

        Args:
            batch_size: Samples in a minibatch. By default, the whole rollout is one.

        Returns:
            The minibatches. Under `torchrun`, each is this rank's share of one.
        """
        return self.trainer.current.learner.minibatches(batch_size)

    def standardize(self, advantages: Tensor) -> Tensor:
        """Shifts and scales a minibatch's advantages to mean 0 and standard deviation 1.

        Under `torchrun`, the mean and the deviation are those of all ranks together.
        """
        return self.trainer.current.learner.standardize(advantages)

    def _warmth(self, steps: int) -> float:
        first = self._progress.schedule_starts.get("warmup_steps", 0)
        return self._config.warmth(max(steps - first, 0))
