"""What the rehearsal and the check share: a spare env, and random actions that it allows."""

import contextlib
import copy
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from pyacrl.envs import masks
from pyacrl.envs.compiled.actions import action_bounds
from pyacrl.spaces import ActionDecoder, action_layout

LONGEST_EPISODE = 200


def spare(env: Any) -> Any:
    """A copy that can be played without harm to `env`, and without a call to the user's maker."""
    twin = object.__new__(type(env))
    memo = {id(env): twin}
    for name, value in vars(env).items():
        with contextlib.suppress(Exception):  # a file or a window, which compiled code cannot use
            value = copy.deepcopy(value, memo)
        vars(twin)[name] = value
    return twin


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        yield


class Player:
    """Half of its episodes repeat their actions for a while, which reaches farther states."""

    def __init__(self, space: Any, seed: int) -> None:
        self.layout, self._bounds = action_layout(space), action_bounds(space)
        self._decode, self._rng = ActionDecoder(space), np.random.default_rng(seed)
        self._repeats, self._noise = seed % 2 * 0.85, self._draw()

    def _draw(self) -> Any:
        return self._rng.random(self.layout.width)

    def act(self, mask: Any) -> tuple[Any, Any]:
        """An action as compiled code is given it, and as Python is."""
        layout, columns = self.layout, []
        if self._rng.random() >= self._repeats:
            self._noise = self._draw()
        scores, noise = self._noise[: layout.choices], self._noise[layout.choices :]
        if layout.choices:
            scores = scores + (0 if mask is None else masks.as_bools(mask, layout, ()))
            spans = layout.spans or [(0, layout.choices)]
            columns += [scores[begin:end].argmax() for begin, end in spans]
        if layout.continuous:
            low, high = (each[-layout.continuous :] for each in self._bounds)
            start = np.where(low > -1e6, low, np.minimum(high, 1) - 2)
            stop = np.where(high < 1e6, high, np.maximum(start, -1) + 2)
            columns += [*(start + (stop - start) * (1.2 * noise - 0.1)).clip(low, high)]
        raw = np.array(columns, layout.dtype)
        return raw, self._decode.each(raw[None])[0]
