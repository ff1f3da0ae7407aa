"""One minibatch."""

from typing import TYPE_CHECKING, Any, NamedTuple

from pyacrl.arrays import Array

if TYPE_CHECKING:
    import torch


class Sequences(NamedTuple):
    """How a minibatch's observations, time-major, make up runs of consecutive steps."""

    state: Array  # [sequences, state size], before the first step of each
    starts: Array  # [steps, sequences]: the observation is an episode's first
    kept: Array | None  # the observations that the other fields belong to; None for all


class Batch(NamedTuple):
    """A minibatch of samples from a rollout. Each array has a row for each sample."""

    observations: Array
    """What the policy saw. In an agent's `loss`, they are encoded as the network reads them."""
    actions: Array
    """The actions that were taken. Discrete ones count from 0."""
    log_probs: Array
    """The log-probability that each action had when it was taken."""
    values: Array
    """The critic's estimates at that time."""
    advantages: Array
    """The advantages, not yet standardised."""
    returns: Array
    """The targets for the critic."""
    action_masks: Array | None = None
    """Which actions were allowed, or None if there are no masks."""
    sequences: Sequences | None = None
    """For a recurrent policy, how the observations make up sequences. Otherwise None."""

    def to(self, device: "str | torch.device") -> "Batch":
        """Gives the same minibatch as tensors on `device`. What is there already is not copied."""
        import torch

        def move(array: Array) -> Any:
            if isinstance(array, Sequences):
                return Sequences(*map(move, array))
            return None if array is None else torch.as_tensor(array, device=device)

        return Batch(*map(move, self))
