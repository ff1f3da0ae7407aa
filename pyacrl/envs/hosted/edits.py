"""What users set on the envs that we made for them, so that fresh copies get it too."""

import copy
import operator
from collections.abc import Callable
from typing import Any

from pyacrl.envs.hosted.scores import layers

Edits = dict[tuple[int, str], Any]  # by a wrapper's depth and an attribute's name

_PLAIN = (int, float, str, tuple, type(None))
_NEVER = ("env", "obs_rms", "return_rms")  # statistics have a way of their own


class EditLog:
    """Compares one env's attributes before and after the user's code has run."""

    def __init__(self, env: Any) -> None:
        own = [*layers(env), *getattr(env.unwrapped, "inner_layers", ())]  # as a game has
        self._tables = [vars(layer) for layer in own]
        self.edits: Edits = {}
        self.mark()

    def mark(self) -> None:
        self._seen = [table.copy() for table in self._tables]

    def note(self, was_played: Callable[[], bool] = bool) -> None:
        """If the user has played the env too, most of what changed is its episode's own."""
        for depth, (now, seen) in enumerate(zip(self._tables, self._seen, strict=True)):
            if len(now) == len(seen) and all(map(operator.is_, now.values(), seen.values())):
                continue
            is_episodic = was_played()
            for name, value in now.items():
                is_setting = isinstance(value, _PLAIN) or not (is_episodic or name.startswith("_"))
                if is_setting and name not in _NEVER and value is not seen.get(name, self):
                    self.edits[depth, name] = value
            self._seen[depth] = now.copy()

    def note_one(self, name: str) -> None:
        """For an attribute that was set while the env may have been stepping."""
        for depth, table in enumerate(self._tables):
            if name in table and name not in _NEVER:
                self.edits[depth, name] = table[name]
                break

    def apply(self, edits: Edits) -> None:
        for (depth, name), value in edits.items():
            is_data = isinstance(value, list | dict) or hasattr(value, "shape")
            self._tables[depth][name] = copy.copy(value) if is_data else value
        self.edits |= edits
        self.mark()


class GuardsAttributes:
    """For our vector envs: a name that their envs have cannot be set on the batch in vain."""

    is_built = False

    def __setattr__(self, name: str, value: Any) -> None:
        is_new = self.is_built and name not in vars(self) and not hasattr(type(self), name)
        if is_new and all(self.call("has_wrapper_attr", name)):  # type: ignore[attr-defined]
            raise AttributeError(f"{name} belongs to each env: call set_attr({name!r}, value)")
        super().__setattr__(name, value)
