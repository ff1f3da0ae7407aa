"""The info dicts of a batch, laid out as Gymnasium's vector envs lay them out."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from pyacrl.arrays import BOOL, Array, Place
from pyacrl.envs.tables.table import Table


class TableInfos:
    """Looks up `prob` and `action_mask` from the variables of tabular envs, on their device."""

    def __init__(self, table: Table, place: Place) -> None:
        self._place, self._last_state = place, table.states - 1
        masks = table.action_masks
        self._masks = None if masks is None else place.cast(masks, np.dtype(np.int8), "masks")

    def masks(self, variables: Array) -> Array | None:
        if self._masks is None:
            return None
        if self._place.is_gpu:
            return self._masks[variables[0].long().clamp_(0, self._last_state)]
        return self._masks.take(variables[0].astype(np.intp), axis=0, mode="clip")

    def info(self, variables: Array, reporting: Array | None = None) -> dict[str, Any]:
        if reporting is None:
            reporting = ~self._place.zeros(variables.shape[1], BOOL)
        # `| False` copies an array of either kind.
        info = {"prob": variables[1] * reporting, "_prob": reporting | False}
        if (masks := self.masks(variables)) is not None:
            info |= {"action_mask": masks * reporting[:, None], "_action_mask": reporting | False}
        return info


def final_info(
    place: Place,
    final: Array,
    ended: Array,
    details: dict[str, Any],
    separate: Callable[[Array], Iterable[Any]] = iter,
) -> dict[str, Any]:
    """`separate` makes each env's observation of its row."""
    if place.is_gpu:  # dense and always present, since asking which ended would wait
        filler = math.nan if final.is_floating_point() else -1
        rows = final.masked_fill_(~ended.view(-1, *[1] * (final.ndim - 1)), filler)
    else:
        (indices,) = ended.nonzero()
        if not indices.size:
            return {}
        rows = np.empty(len(ended), object)
        rows[indices] = np.fromiter(separate(final[indices]), object, indices.size)
    return {
        "final_obs": rows,
        "_final_obs": ended,
        "final_info": details,
        "_final_info": ended | False,
    }
