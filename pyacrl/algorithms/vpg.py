"""The vanilla policy gradient (Sutton et al., 2000): whole episodes, and a learned baseline."""

from pyacrl.algorithms.a2c import A2C
from pyacrl.algorithms.weights import weigh_steps
from pyacrl.config import VPGConfig


class VPG(A2C):
    """The vanilla policy gradient: REINFORCE with a critic as its baseline.

    The loss is A2C's: -log pi * weight, plus the critic's squared error from the reward-to-go. Its
    settings are those of `pyacrl.config.VPGConfig`.
    """

    name = "vpg"
    config: VPGConfig
    is_capturable = False

    def before_descent(self) -> dict[str, float]:
        weigh_steps(self.buffer, self.config)
        return {}
