"""What each log-probability of a rollout of whole episodes is multiplied by."""

from typing import Any

from pyacrl import returns
from pyacrl.config import REINFORCEConfig, VPGConfig
from pyacrl.rollout.buffer import RolloutBuffer


def weigh_steps(buffer: RolloutBuffer, config: REINFORCEConfig | VPGConfig) -> None:
    """Puts the chosen weight in `buffer.advantages`, scaled for a mean over the valid steps."""
    settings: Any = config
    rewards, ends = buffer.rewards * buffer.reward_scale, (buffer.terminated, buffer.truncated)
    plain = rewards, *ends, config.gamma
    valued = rewards, buffer.values, buffer.last_values, *ends, buffer.final_values, config.gamma
    match config.weight:
        case "total_return":
            weights = returns.total_return(*plain)
        case "reward_to_go":
            weights = returns.reward_to_go(*plain)
        case "baseline":
            weights = returns.monte_carlo_advantage(*valued)
        case "td_error":
            weights = returns.td_error(*valued)
        case "n_step":
            weights = returns.n_step_advantage(*valued, settings.td_steps)
        case "gae":
            weights = returns.gae(*valued, settings.gae_lambda)[0]
    # A mean divides by the count of steps, which would shrink long episodes. This undoes it.
    buffer.advantages[:] = weights * (int(buffer.valid.sum()) / config.samples_per_step())
