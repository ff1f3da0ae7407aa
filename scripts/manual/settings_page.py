"""Writes the tables of docs/settings.md from the classes in pyacrl/config.py.

Run it after changing a setting: python -m scripts.manual.settings_page
"""

import ast
import dataclasses
import functools
import inspect
import itertools
import re
import types
import typing
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pyacrl.config import CONFIGS, Config

PAGE = Path(__file__).parents[2] / "docs" / "settings.md"
MARK = "<!-- The rest is written by `python -m scripts.manual.settings_page`. -->\n"

_ORDER = sorted(CONFIGS, key=lambda name: (name != "ppo", name))  # PPO's default comes first
# A setting that is in none of these goes under the last heading.
_GROUPS = {
    "The run": "total_steps seed verbose",
    "Envs and rollouts": "num_envs n_steps vectorization_mode env_kwargs action_masks num_workers "
    "longest_episode",
    "Normalisation": "normalize normalize_observations normalize_rewards normalize_advantage",
    "Returns and advantages": "gamma gae_lambda weight td_steps",
    "The learning rate": "learning_rate learning_rate_schedule min_learning_rate max_learning_rate "
    "warmup_steps",
    "The network": "hidden activation layer_norm shared critic_hidden critic_only network "
    "log_std_init recurrent recurrent_size recurrent_layers sequence_length",
    "Hardware": "device engine precision threads distributed cuda_graphs compile",
    "The loss and the update": "",
}
_HEAD = "| Setting and option | Type | Default | Algorithms | Meaning |\n|---|---|---|---|---|"


def updated(page: str) -> str:
    fields: dict[str, dict[str, dataclasses.Field[Any]]] = defaultdict(dict)
    for algorithm in _ORDER:
        for field in dataclasses.fields(CONFIGS[algorithm]):
            fields[field.name][algorithm] = field
    groups = {heading: names.split() for heading, names in _GROUPS.items()}
    placed = {*itertools.chain(*groups.values())}
    groups[[*groups][-1]] += [name for name in fields if name not in placed]
    tables = [
        "\n".join([f"\n## {heading}\n", _HEAD, *(_row(name, fields[name]) for name in names)])
        for heading, names in groups.items()
    ]
    return page.partition(MARK)[0] + MARK + "\n".join(tables) + "\n"


def _row(name: str, fields: dict[str, dataclasses.Field[Any]]) -> str:
    def cell(text_for: Callable[[str], str]) -> str:
        """PPO's text or the only one, and then each other with the algorithms that it is for."""
        users = defaultdict(list)
        for algorithm in fields:
            users[text_for(algorithm)].append(algorithm.upper())
        return "<br>".join(
            text if "PPO" in names or len(users) == 1 else f"{', '.join(names)}: {text}"
            for text, names in users.items()
        )

    cells = [
        f"`{name}`<br>`--{name.replace('_', '-')}`",
        cell(lambda algorithm: _type(fields[algorithm].type)),
        cell(lambda algorithm: _literal(getattr(CONFIGS[algorithm](), name))),
        "all" if len(fields) == len(CONFIGS) else ", ".join(map(str.upper, fields)),
        cell(lambda algorithm: _marked(_meaning(CONFIGS[algorithm], name), fields[algorithm].type)),
    ]
    return f"| {' | '.join(cells)} |"


def _type(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return f"{_type(arguments[0])} or `None`"
    if origin is typing.Literal:
        return ", ".join(map(_literal, arguments))
    if origin is tuple:
        return f"tuple of {_type(arguments[0])}"
    return str((origin or kind).__name__)


def _literal(value: object) -> str:
    return f"`{value!r}`".replace("'", '"')


def _marked(text: str, kind: Any) -> str:
    """With names and the setting's choices as code. A docstring is also plain text for --help."""
    choices = typing.get_args(kind) if typing.get_origin(kind) is typing.Literal else ()
    words = "|".join([r"\w+_\w+", "None", "normalize", "gamma", *choices])
    return re.sub(rf"\b({words})\b", r"`\1`", text)


def _meaning(config: type[Config], name: str) -> str:
    for kind in config.__mro__[:-1]:
        if name in _docstrings(kind):
            return _docstrings(kind)[name]
    raise ValueError(f"{config.__name__}.{name} has no docstring")


@functools.cache
def _docstrings(kind: type) -> dict[str, str]:
    """The string under each field that has one."""
    found, (definition,) = {}, ast.parse(inspect.getsource(kind)).body
    for pair in itertools.pairwise(definition.body):
        match pair:
            case ast.AnnAssign(ast.Name(field)), ast.Expr(ast.Constant(text)):
                found[field] = " ".join(text.split())
    return found


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text("utf-8")), "utf-8")
