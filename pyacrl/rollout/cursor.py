"""Where a batch of envs stands between rollouts."""

from pyacrl.envs.moves import Watch
from pyacrl.rollout.sources import Source


class EnvCursor:
    def __init__(self, source: Source, seed: int | None) -> None:
        self.source = source
        self.seed = seed  # for the first reset only
        self._watch = Watch(source.envs)
        self._mark: int | None = None

    @property
    def is_in_step(self) -> bool:
        """Whether the envs are where the last rollout left them."""
        return self._mark == self._watch.moves()

    @is_in_step.setter
    def is_in_step(self, value: bool) -> None:
        self._mark = self._watch.mark() if value else None
