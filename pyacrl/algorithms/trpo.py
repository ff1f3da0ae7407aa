"""Trust region policy optimisation (Schulman et al., 2015): NPG with a line search."""

from torch import Tensor

from pyacrl.algorithms.npg import NPG
from pyacrl.config import TRPOConfig
from pyacrl.training.natural import LocalPolicy


class TRPO(NPG):
    """Trust region policy optimisation: NPG's step, shortened until it keeps a bound on the KL.

    Its settings are those of `pyacrl.config.TRPOConfig`.
    """

    name = "trpo"
    config: TRPOConfig

    def take_step(self, actor: LocalPolicy, step: Tensor) -> tuple[float, float] | None:
        config = self.config
        for tries in range(config.line_search_max_iter):
            actor.move(step * config.line_search_shrinking_factor**tries)
            loss, kl = actor.measure()
            if kl <= config.target_kl and loss < actor.loss:
                return loss, kl
        return None
