"""The trainers, one short file each."""

import importlib
from typing import Any

from torch import nn

from pyacrl.envs.opening import EnvLike
from pyacrl.files import PathLike
from pyacrl.training import fusion
from pyacrl.training.agent import Agent
from pyacrl.training.saving import Checkpoint


def agent_class(name: str) -> type[Agent[Any]]:
    """For one of the names in `pyacrl.config.CONFIGS`."""
    kind: type[Agent[Any]] = getattr(importlib.import_module(f"{__name__}.{name}"), name.upper())
    return kind


def load(
    path: PathLike, env: EnvLike | None = None, *, policy: nn.Module | None = None, **changes: Any
) -> Agent[Any]:
    """Loads an agent from a checkpoint, ready to act or to go on training.

    A checkpoint holds no code, so an env function or a module of your own must be passed again.

    Args:
        path: A file from `Agent.save`, or a run folder, whose latest checkpoint is taken.
        env: The env to go on with. It is needed unless the agent was trained on an id or a native
            vector env. Its spaces must be the saved ones.
        policy: A module of the saved shape, if the agent had one of your own. The saved weights
            are put into it.
        **changes: Settings to change, such as `learning_rate=1e-4`, and any `encoder`. The
            network's settings, the normalisation and the optimiser cannot change.

    Returns:
        An agent of the algorithm that was saved. For a subclass of yours, call its own `load`.
    """
    saved = Checkpoint(path, changes.setdefault("distributed", True))
    kind = agent_class(saved.algorithm)
    if subclass := saved.tree["subclass"]:
        raise TypeError(
            f"{path} was saved by the class {subclass}: call {subclass}.load(), "
            f"or {kind.__name__}.load() to do without what that class changes"
        )
    if missing := [x for x in saved.tree.get("replaced", ()) if x not in fusion.replaced(kind)]:
        raise TypeError(
            f"{path} was trained with {missing[0]} replaced, and a checkpoint holds no code: "
            f"replace it on the class first, or call {kind.__name__}.load() and replace it then"
        )
    return kind.from_checkpoint(saved, env, policy=policy, **changes)
