"""Trust region policy optimisation (Schulman et al., 2015): NPG with a line search."""

from torch import Tensor

from pyacrl.algorithms.npg import NPG
from pyacrl.config import TRPOConfig
from pyacrl.training.natural import LocalPolicy


class TRPO(NPG):
    """`TRPO(env, **settings)`, with the settings of `TRPOConfig`."""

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
