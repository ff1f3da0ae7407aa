"""How an algorithm tells the fused engine its update, and whether that update still stands."""

import math
from typing import Any, NamedTuple

from pyacrl import losses
from pyacrl.checks import MAX_COUNT
from pyacrl.config import Config
from pyacrl.networks import distributions
from pyacrl.networks.fused import Unfusable
from pyacrl.networks.protocol import Outputs
from pyacrl.rollout.buffer import RolloutBuffer
from pyacrl.stock import Definitions, is_original
from pyacrl.training.optimizer import Optimizer
from pyacrl.training.placement import UNTRIED_ON_CARD

__all__ = ["FusedUpdate", "Unfusable"]

# The methods that the fused update stands in for.
DEFINITION = ("loss", "run_loss", "update", "forward", "minibatches", "standardize")
_BUILDING_BLOCKS = Definitions(
    *(losses, distributions.Categorical, distributions.Categoricals, distributions.Gaussian),
    distributions.Mixed,
    *((Outputs, "distribution"), (Optimizer, "step"), (RolloutBuffer, "minibatches")),
)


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


def require_tried_on_card(config: Config, kinds: set[str]) -> None:
    if config.engine == "auto" and (untried := sorted(kinds & UNTRIED_ON_CARD)):
        raise Unfusable(f"its kernels for {untried[0]} have not run on a card yet")


def definition(algorithm: object) -> list[Any]:
    """The functions that say what it computes, as they are now."""
    methods = [getattr(algorithm, name) for name in (*DEFINITION, "before_descent")]
    return [_BUILDING_BLOCKS.now(), *(getattr(method, "__func__", method) for method in methods)]


def replaced(algorithm: object) -> list[str]:
    """What has been assigned over: on the agent, on our classes, or in what they are built from."""
    is_class = isinstance(algorithm, type)
    kinds = (algorithm if is_class else algorithm.__class__).__mro__  # type: ignore[attr-defined]
    ours = [each for each in kinds if each.__module__.startswith("pyacrl.")]
    found = {x for each in ours for x in vars(each).keys() & DEFINITION if not is_original(each, x)}
    found |= set() if is_class else vars(algorithm).keys()
    names = [f"{name}()" for name in DEFINITION if name in found]
    return names + _BUILDING_BLOCKS.replaced()


def is_ours(algorithm: object) -> bool:
    """Whether no code of the user's has a part in the update."""
    return algorithm.__class__.__module__.startswith("pyacrl.") and not replaced(algorithm)


def require_stock_update(algorithm: object) -> None:
    if names := replaced(algorithm):
        raise Unfusable(f"{names[0]} is overridden")
    kinds = algorithm.__class__.__mro__
    author = next(each for each in kinds if "fused_update" in vars(each))
    for name in DEFINITION:
        if getattr(kinds[0], name) is not getattr(author, name):
            raise Unfusable(f"{name}() is overridden")
