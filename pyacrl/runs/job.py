"""What `pyacrl train` is asked to do, and that as TOML."""

import dataclasses
import tomllib
from pathlib import Path
from typing import Any, Self

from pyacrl import checks
from pyacrl.config import CONFIGS, Config
from pyacrl.files import write_atomically
from pyacrl.presets import find_preset
from pyacrl.records.config_file import as_toml


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    env: str
    algo: str
    settings: Config
    preset: bool = True
    eval_episodes: int = 100
    eval_every: int | None = None
    eval_env: str | None = None
    seeds: int = 1
    log_every: int | None = None
    tensorboard: bool = False

    def __post_init__(self) -> None:
        checks.flag("tensorboard", self.tensorboard)
        checks.integer("--eval-episodes", self.eval_episodes, low=0)
        checks.integer("--seeds", self.seeds)
        if self.eval_every is not None:
            checks.integer("--eval-every", self.eval_every, high=2**63)
        if not isinstance(self.eval_env, str | None):
            raise TypeError(f"eval_env must be an id in quotes, not {self.eval_env!r}")
        if self.log_every is not None:
            checks.integer("--log-every", self.log_every, high=2**63)

    @classmethod
    def from_values(cls, values: dict[str, Any]) -> Self:
        """Options and settings side by side, over the env's preset if it has one."""
        env, algo = values.get("env", ""), str(values.get("algo", "ppo")).lower()
        if not isinstance(env, str):
            raise TypeError(f"env must be an id in quotes, not {env!r}")
        config = CONFIGS[checks.choice("--algo", algo, CONFIGS)]
        checks.known_names(f"{algo.upper()} setting", values, cls.keys(algo))
        wants_preset = checks.flag("preset", values.get("preset", True))
        tuned = (find_preset(algo, env) if wants_preset else None) or {}
        settings = config(**tuned | {k: v for k, v in values.items() if k not in _OPTIONS})
        options = {k: v for k, v in values.items() if k in _OPTIONS}
        options.update(env=env, algo=algo)
        return cls(settings=settings, **options)

    @staticmethod
    def keys(algo: str) -> list[str]:
        return [*_OPTIONS, *(field.name for field in dataclasses.fields(CONFIGS[algo]))]

    @property
    def is_tuned(self) -> bool:
        return self.preset and find_preset(self.algo, self.env) is not None

    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _OPTIONS} | dataclasses.asdict(self.settings)

    def run_options(self) -> dict[str, Any]:
        """As keywords of `learn`."""
        names = "eval_episodes", "eval_every", "eval_env", "log_every", "tensorboard"
        return {name: getattr(self, name) for name in names}

    def with_settings(self, **changes: Any) -> Self:
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, **changes))

    def write(self, path: Path) -> None:
        write_atomically(path, self.toml())

    def toml(self) -> bytes:
        return as_toml(self.values())


_OPTIONS = [field.name for field in dataclasses.fields(Job) if field.name != "settings"]


def _with_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_nulls(each) for key, each in value.items()}
    if isinstance(value, list):
        return [*map(_with_nulls, value)]
    return None if value == "None" else value


def read_values(path: Path, has_tables: bool = False) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it with that encoding") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    values: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict) and not has_tables and key.replace("-", "_") != "env_kwargs":
            raise ValueError(f"{path} has a section [{key}]: put its keys at the top level")
        if (name := key.replace("-", "_")) in values:
            raise ValueError(f"{path} sets {name} twice")
        if isinstance(value, float) and value.is_integer():  # 1e6 steps
            value = int(value)
        values[name] = None if value == "none" else _with_nulls(value)
    return values
