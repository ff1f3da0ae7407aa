"""Where a sweep looks for each setting."""

import dataclasses
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any, Protocol

from pyacrl import checks
from pyacrl.config import Config, NPGConfig
from pyacrl.runs.job import read_values

EACH_MACHINES = ("device", "threads", "verbose", "distributed")
_FIXED = ("total_steps", "seed", "env_kwargs", *EACH_MACHINES)
_DISCOUNTS = [0.9, 0.95, 0.98, 0.99, 0.995, 0.999]


class Range(Protocol):
    def draw(self, trial: Any, name: str) -> Any: ...
    def nearest(self, value: Any) -> Any:
        """What Optuna is to draw for this to come as close as it can to `value`."""

    def ends(self) -> list[Any]: ...


@dataclasses.dataclass(frozen=True)
class Choices:
    values: list[Any]

    def draw(self, trial: Any, name: str) -> Any:
        """Numbers are drawn by rank, so that a good one speaks for its neighbours."""
        ranks = range(len(self.values))
        if all(map(_is_number, self.values)):
            return sorted(self.values)[trial.suggest_int(name, 0, ranks[-1])]
        return self.values[trial.suggest_categorical(name, ranks)]

    def nearest(self, value: Any) -> int:
        if all(map(_is_number, self.values)):
            distances = [abs(each - (value or 0)) for each in sorted(self.values)]
            return distances.index(min(distances))
        value = [*value] if isinstance(value, tuple) else value
        return self.values.index(value) if value in self.values else 0

    def ends(self) -> list[Any]:
        return self.values


@dataclasses.dataclass(frozen=True)
class Interval:
    low: float
    high: float
    log: bool
    is_whole: bool

    def draw(self, trial: Any, name: str) -> Any:
        suggest = trial.suggest_int if self.is_whole else trial.suggest_float
        return suggest(name, self.low, self.high, log=self.log)

    def nearest(self, value: Any) -> Any:
        return min(max(value or 0, self.low), self.high)

    def ends(self) -> list[Any]:
        return [self.low, self.high]


def default_ranges(config: Config, is_continuous: bool, fixed: Collection[str]) -> dict[str, Any]:
    """As a file would give them. They lie around `config`'s settings, and hold those."""

    def around(name: str, most: int) -> list[int]:
        own = getattr(config, name, 1)
        return [n for n in (own // 4, own // 2, 2 * own, 4 * own) if 4 <= n <= most]

    rate, longest = config.learning_rate or 3e-4, config.total_steps // config.num_envs // 10
    ranges: dict[str, Any] = {
        "learning_rate": {"low": rate / 10, "high": min(rate * 10, 1), "log": True},
        "gamma": _DISCOUNTS,
        "gae_lambda": [0.5, 0.8, 0.9, 0.95, 0.98],
        "n_steps": around("n_steps", longest),
        "batch_size": around("batch_size", config.n_steps * config.num_envs),
        "n_epochs": [2, 4, 8, 16],
        "clip_range": [0.1, 0.2, 0.3],
        "ent_coef": [0.0, 0.001, 0.003, 0.01, 0.03, 0.1],
    }
    if is_continuous:
        ranges["log_std_init"] = [-2.0, -1.5, -1.0, -0.5, 0.0, 0.5]
    if isinstance(config, NPGConfig):
        ranges["target_kl"] = [0.003, 0.01, 0.02, 0.05]
    if getattr(config, "weight", "gae") != "gae":
        del ranges["gae_lambda"]
    return {
        name: sorted({*spec, getattr(config, name)}) if isinstance(spec, list) else spec
        for name, spec in ranges.items()
        if hasattr(config, name) and name not in fixed
    }


def read_ranges(path: Path, config: Config) -> dict[str, Any]:
    specs = read_values(path, has_tables=True)
    try:
        parse_ranges(specs, config)
    except (TypeError, ValueError) as error:
        error.add_note(f"(in {path})")
        raise
    return specs


def parse_ranges(specs: dict[str, Any], config: Config) -> dict[str, Range]:
    """Each value that bounds a range must be one that `config` takes."""
    if not specs:
        raise ValueError("there is no setting to tune")
    kinds = {field.name: field.type for field in dataclasses.fields(config)}
    checks.known_names("setting", specs, kinds)
    if fixed := [name for name in specs if name in _FIXED]:
        raise ValueError(f"{fixed[0]} cannot be tuned, since every trial must have the same")
    ranges = {
        name: _parse(name, spec, kinds[name] in (int, int | None)) for name, spec in specs.items()
    }
    first = {name: each.ends()[0] for name, each in ranges.items()}
    for name, each in ranges.items():
        for value in each.ends():
            dataclasses.replace(config, **with_floors(config, first | {name: value}))
    return ranges


def with_floors(config: Config, drawn: dict[str, Any]) -> dict[str, Any]:
    """A schedule's floor that is not drawn itself keeps its ratio to the setting that is."""
    floors = {
        f"min_{name}": value * (floor / getattr(config, name))
        for name, value in drawn.items()
        if (floor := getattr(config, f"min_{name}", None)) and _is_number(value)
    }
    return floors | drawn


def _parse(name: str, spec: Any, is_whole: bool) -> Range:
    if isinstance(spec, list) and spec:
        return Choices(spec)
    if not isinstance(spec, dict) or not {"low", "high"} <= spec.keys():
        raise ValueError(
            f"{name} must be a list of choices or a table such as "
            f"{{low = 1, high = 8, log = true}}, not {spec!r}"
        )
    checks.known_names(f"key of {name}", spec, ("low", "high", "log"))
    low, high, log = spec["low"], spec["high"], checks.flag("log", spec.get("log", False))
    if not (_is_number(low) and _is_number(high) and low < high):
        raise ValueError(f"{name} needs numbers with low below high, not {low!r} and {high!r}")
    if log and low <= 0:
        raise ValueError(f"{name} needs a low above 0 for log = true")
    return Interval(low, high, log, is_whole)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)
