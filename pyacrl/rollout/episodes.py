"""Rollouts of whole episodes.

Every env is reset, takes n_steps steps, and finishes the episode that it is then in. So whether an
episode counts is settled before its first step, and by Wald's identity the expected sum of the
episodes' gradients is the true gradient times the expected number of episodes. Dropping unfinished
episodes instead would favour short ones.
"""

from typing import Any

import numpy as np

from pyacrl.arrays import BOOL, Array, library_of, to_numpy
from pyacrl.rollout.buffer import RolloutBuffer
from pyacrl.rollout.collector import Collector, Runner


class EpisodeCollector(Collector):
    """Collects in short chunks of a fixed size, then sizes the buffer to hold them all."""

    has_fixed_size = False

    def __init__(self, *arguments: Any, longest_episode: int) -> None:
        super().__init__(*arguments)
        self._n_steps, self._longest_episode = self.buffer.n_steps, longest_episode
        self._horizon = self._n_steps
        self.buffer.gae_lambda = 1.0  # a critic is fitted to the episodes' own returns

    def begin(self) -> None:
        self.restart()  # episodes that the old policy began are of no use
        super().begin()

    def collect(self, graphs: Runner) -> int:
        chunks, lengths = self._play(graphs)
        buffer, played = self.buffer, len(chunks) * self._target.n_steps
        size = 1 << (played - 1).bit_length()  # few sizes, so that it is seldom reallocated
        if size != buffer.n_steps:
            buffer.resize(size)
        buffer.discard()
        for name, array in buffer.experience().items():
            library_of(array).concatenate([chunk[name] for chunk in chunks], out=array[:played])
            array[played:] = array[0]  # padding that is as sound as the data
        counted = buffer.place.cast(np.arange(size)[:, None] < lengths, BOOL, "valid")
        buffer.valid &= counted
        if buffer.scores is not None:
            buffer.game_ends &= counted
        buffer.terminated |= ~buffer.valid  # so that no sum starts at or runs through a filler
        buffer.has_gaps = True
        return played * buffer.num_envs

    def _make_target(self) -> RolloutBuffer:
        # Longer chunks cost less Python a step, and run further past the last episode's end.
        steps = min(max(self.buffer.n_steps // 16, 1), 64)
        return self.buffer.sibling(steps, seed=int(self.buffer.key[0]))

    def _keys(self) -> dict[str, Array]:
        return super()._keys() | {"leg": self._target.key}  # as checkpoints name it

    def _play(self, graphs: Runner) -> tuple[list[dict[str, Array]], Array]:
        """Copies of each chunk's fields, and the row after each env's last episode."""
        chunk, chunks = self._target, list[dict[str, Array]]()
        lengths, copy = np.zeros(chunk.num_envs, np.int64), library_of(chunk.valid).asarray
        played = 0
        while played < self._n_steps or not lengths.all():
            if played >= self._n_steps + self._longest_episode:
                raise RuntimeError(
                    f"an episode had not ended after {self._longest_episode:,} steps: "
                    "give the env a time limit, or raise longest_episode"
                )
            if len(chunks).bit_count() == 1:  # room for twice as many, and for the buffer of them
                size = 4 * len(chunks) * chunk.nbytes
                chunk.place.require_memory(size, "a rollout of whole episodes")
            chunk.first_step = played
            super().collect(graphs)
            chunks.append({name: copy(x, copy=True) for name, x in chunk.experience().items()})
            early = max(self._n_steps - 1 - played, 0)  # an ending in these rows is not the last
            if early < chunk.n_steps:
                ended = to_numpy(chunk.terminated | chunk.truncated)[early:]
                is_last = (lengths == 0) & ended.any(0)
                lengths = np.where(is_last, played + early + ended.argmax(0) + 1, lengths)
            played += chunk.n_steps
        return chunks, lengths
