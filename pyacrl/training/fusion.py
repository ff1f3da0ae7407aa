"""How an algorithm tells the fused engine its update, and whether that update still stands."""

import math
from typing import Any, NamedTuple

from pyacrl.checks import MAX_COUNT
from pyacrl.networks.fused import Unfusable
from pyacrl.rollout.buffer import RolloutBuffer

__all__ = ["FusedUpdate", "Unfusable"]

# The methods that the fused update stands in for.
DEFINITION = ("loss", "update", "forward", "minibatches", "standardize")


class FusedUpdate(NamedTuple):
    """An algorithm's update, as settings of the fused engine's one loss."""

    epochs: int
    batch_size: int = MAX_COUNT  # everything
    kl_limit: float = math.inf
    use_ratio: bool = False
    normalize_advantage: bool = False
    clip_range_vf: float = math.inf
    ent_coef: float = 0.0
    vf_coef: float = 0.5


def bind_learner(network: Any, buffer: RolloutBuffer) -> Any:
    try:
        return buffer.place.backend.Learner(network, buffer.core)
    except ValueError as error:  # a GPU has no room for the loss beside the network
        raise Unfusable(str(error)) from None


def definition(algorithm: object) -> list[Any]:
    """The functions that say what it computes, as they are now."""
    methods = [getattr(algorithm, name) for name in (*DEFINITION, "before_descent")]
    return [getattr(method, "__func__", method) for method in methods]


def require_stock_update(algorithm: object) -> None:
    author = next(each for each in algorithm.__class__.__mro__ if "fused_update" in vars(each))
    for name, function in zip(DEFINITION, definition(algorithm), strict=False):
        if function is not getattr(author, name):
            raise Unfusable(f"{name}() is overridden")
