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
    observations: Array
    actions: Array
    log_probs: Array
    values: Array
    advantages: Array
    returns: Array
    action_masks: Array | None = None
    sequences: Sequences | None = None

    def to(self, device: "str | torch.device") -> "Batch":
        """The same as tensors on `device`, with no copy if that is where they are."""
        import torch

        def move(array: Array) -> Any:
            if isinstance(array, Sequences):
                return Sequences(*map(move, array))
            return None if array is None else torch.as_tensor(array, device=device)

        return Batch(*map(move, self))
