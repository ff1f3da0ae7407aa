"""Rollouts of whole episodes, and the weights of their log-probabilities.

Every env is reset, takes n_steps steps, and finishes the episode that it is then in. So whether an
episode counts is settled before its first step, and by Wald's identity the expected sum of the
episodes' gradients is the true gradient times the expected number of episodes. Dropping unfinished
episodes instead would favour short ones.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from pyacrl import returns
from pyacrl.arrays import Array, to_numpy
from pyacrl.rollout.actors import Actor, FusedActor
from pyacrl.rollout.buffer import STEP_FIELDS, RolloutBuffer
from pyacrl.rollout.sources import Source, source_for
from pyacrl.training.engine import Engine
from pyacrl.training.loop import Iteration

if TYPE_CHECKING:
    from pyacrl.config import REINFORCEConfig, VPGConfig

_COMPUTED = ("advantages", "returns")


def weigh_steps(buffer: RolloutBuffer, config: "REINFORCEConfig | VPGConfig") -> None:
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


class EpisodeEngine(Engine):
    """Collects in short legs of a fixed size, then sizes the agent's buffer to hold them all."""

    def iterate(self, steps_done: int) -> Iteration:
        self.cursor.is_in_step = False  # episodes that the old policy began are of no use
        return super().iterate(steps_done)

    def _open_source(self) -> Source:
        agent = self._agent
        agent.buffer.gae_lambda = 1.0  # a critic is fitted to the episodes' own returns
        # Longer legs cost less Python a step, and run further past the last episode's end.
        steps = min(max(agent.config.n_steps // 16, 1), 64)
        self.leg = agent.buffer.sibling(steps, seed=int(agent.buffer.arrays["key"][0]))
        self._collected = [n for n in STEP_FIELDS if n in self.leg.arrays and n not in _COMPUTED]
        return source_for(agent.envs, self.leg, not agent.config.action_masks)

    def _choose(self) -> None:
        super()._choose()
        is_fused = isinstance(self.actor, FusedActor)
        self._leg_actor: Actor = self._fuse(self.leg) if is_fused else self._torch_actor(self.leg)

    def _last_to_act(self) -> Actor:
        return self._leg_actor

    def _fill_buffer(self) -> int:
        legs, lengths = self._play()
        buffer, played = self._agent.buffer, len(legs) * self.leg.n_steps
        size = 1 << (played - 1).bit_length()  # few sizes, so that it is seldom reallocated
        if size != buffer.n_steps:
            buffer.resize(size)
            self._bind_networks()
        buffer.discard()
        join: Any = torch.cat if buffer.place.is_gpu else np.concatenate
        for name, parts in zip(self._collected, zip(*legs, strict=True), strict=True):
            array = buffer.arrays[name]
            join(parts, out=array[:played])
            array[played:] = array[0]  # padding that is as sound as the data
        buffer.valid &= buffer.place.cast(np.arange(size)[:, None] < lengths, np.dtype(bool), "")
        buffer.terminated |= ~buffer.valid  # so that no sum starts at or runs through a filler
        buffer.has_gaps = True
        return played * buffer.num_envs

    def _play(self) -> tuple[list[list[Array]], Array]:
        """Copies of each leg's fields, and the row after each env's last episode."""
        config, leg = self._agent.config, self.leg
        keep: Any = torch.clone if leg.place.is_gpu else np.ndarray.copy
        legs: list[list[Array]] = []
        lengths = np.zeros(leg.num_envs, np.int64)
        played = 0
        while played < config.n_steps or not lengths.all():
            if played >= config.n_steps + config.longest_episode:
                raise RuntimeError(
                    f"an episode had not ended after {config.longest_episode:,} steps: "
                    "give the env a time limit, or raise longest_episode"
                )
            if len(legs).bit_count() == 1:  # room for twice as many, and for the buffer of them
                leg.place.require_memory(4 * len(legs) * leg.nbytes, "a rollout of whole episodes")
            leg.first_step = played
            self._collect(self._leg_actor, leg)
            legs.append([keep(leg.arrays[name]) for name in self._collected])
            early = max(config.n_steps - 1 - played, 0)  # an ending in these rows is not the last
            if early < leg.n_steps:
                ended = to_numpy(leg.terminated | leg.truncated)[early:]
                is_last = (lengths == 0) & ended.any(0)
                lengths = np.where(is_last, played + early + ended.argmax(0) + 1, lengths)
            played += leg.n_steps
        return legs, lengths
