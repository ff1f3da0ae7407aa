"""Charts that carry a digest of their data, since pixels differ from one matplotlib to the next."""

import hashlib
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.results import plain


class Chart(NamedTuple):
    draw: Callable[[Any, Any], None]  # given an empty matplotlib Figure and the data
    data: Any  # plain data: all that the picture depends on

    @property
    def digest(self) -> str:
        text = json.dumps([plain(self.data), inspect.getsource(self.draw)])
        return f"data sha256 {hashlib.sha256(text.encode()).hexdigest()}"

    def is_in(self, path: Path) -> bool:
        return path.exists() and self.digest.encode() in path.read_bytes()

    def save(self, path: Path) -> None:
        from matplotlib.figure import Figure

        figure = Figure(layout="constrained", dpi=130)
        self.draw(figure, plain(self.data))
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, metadata={"Description": self.digest})
