"""Lets one half of the envs step while the network acts for the other."""

from collections.abc import Callable
from typing import Any

from torch import nn

from pyacrl.arrays import INT64, Array
from pyacrl.envs.batch import EnvBatch
from pyacrl.networks import watch
from pyacrl.networks.network import Network
from pyacrl.rollout.buffer import RolloutBuffer

_ROW_BY_ROW = frozenset(
    {nn.Sequential, nn.ModuleList, nn.Identity, nn.Flatten, nn.Linear, nn.Conv2d, nn.LayerNorm}
    | {nn.Tanh, nn.ReLU, nn.ELU, nn.SiLU, nn.GELU}
)


class Lookahead:
    """The network acts on each whole row twice: first as soon as the early half's part is there.

    So its shapes, its graph and each env's noise are those of a plain step, and so are the results.
    """

    def __init__(self, batch: EnvBatch, network: Network, buffer: RolloutBuffer) -> None:
        self._batch, self._network, self._buffer = batch, network, buffer
        early = batch.stagger() if self._is_row_by_row() else None
        self._early = None if early is None else buffer.place.cast(early, INT64, "envs")
        self._sent: list[Array] = []

    def is_exact(self) -> bool:
        return self._early is not None and self._is_row_by_row()

    def step(
        self, t: int, choose: Callable[[int], Array], step: Callable[..., Array], rows: Any
    ) -> Array:
        """Calls `step(t, choose(t), rows)`, and within that `choose(t + 1)`."""
        buffer, early = self._buffer, self._early
        fields = buffer.actions, buffer.log_probs

        def ahead() -> Array:
            actions = choose(t + 1)
            self._sent = [field[t + 1][early] for field in fields]
            return actions

        actions = choose(t)
        if t:  # what was played is what is learnt from, even if a card's sums do not repeat
            for field, sent in zip(fields, self._sent, strict=True):
                field[t][early] = sent
        self._batch.ahead = ahead if t + 1 < buffer.n_steps else None
        try:
            return step(t, actions, rows)
        finally:
            self._batch.ahead = None

    def _is_row_by_row(self) -> bool:
        """An env's action depends on its observation alone, and acting changes nothing."""
        network = self._network
        if network.state_size or network.core is not None:
            return not network.state_size
        modules = [*network.policy.modules()]
        kinds = {type(each) for each in modules} - _ROW_BY_ROW
        is_stock = all(kind.__module__.startswith("pyacrl.networks.") for kind in kinds)
        has_hooks = watch.has_global_hooks() or watch.has_hooks(network.policy)
        return is_stock and not (has_hooks or any(map(watch.is_patched, modules)))
