"""One native env's attributes, under the names that Gymnasium's envs give them."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pyacrl import checks
from pyacrl.arrays import FLOAT64, INT64, to_numpy
from pyacrl.envs.native.seeding import generator_from, seed_from, stream_of

Envs = Any  # a NativeVectorEnv, which is built on this module

_SHARED = ("metadata", "render_mode", "spec", "table")
# What a counterpart that is never stepped cannot tell, and its methods that need no episode.
_EPISODIC = ("steps_beyond_terminated", "last_u", "lastaction", "taxi_orientation", "state", "s")
_PURE_METHODS = ("encode", "decode", "action_mask")
_TIME_LIMIT = ("max_episode_steps", "_max_episode_steps")  # the second is TimeLimit's name for it


def read(envs: Envs, name: str) -> Sequence[Any]:
    """The attribute of each env. Methods come back uncalled."""
    indices = range(envs.num_envs)
    if name == _state_name(envs):
        states = to_numpy(envs.state).copy()
        states.flags.writeable = False  # an edit in place would be lost
        return list(states) if envs.table is None else states[:, 0].astype(int).tolist()
    if name == "np_random":
        return [generator_from(stream) for stream in to_numpy(envs.streams)]
    if name == "np_random_seed":
        return [seed_from(words) for words in envs.seeds]
    if name in envs.tags:
        return list(envs.tags[name])
    if name == "render":
        return [functools.partial(envs.render_one, i) for i in indices]
    if name == "action_masks" and envs.has_action_masks:
        return [lambda mask=mask: mask for mask in to_numpy(envs.action_masks())]
    return [_shared(envs, name)] * envs.num_envs


def write(envs: Envs, name: str, values: Sequence[Any]) -> None:
    """Sets it on each env. Refuses a name of the env's own whose value it would not see."""
    place, table = envs.place, envs.table
    keywords = list(envs.type.keywords) if table is None else []
    if name == _state_name(envs) and table is None:
        envs.state = values
    elif name == _state_name(envs) and table is not None:
        indices = [checks.integer(name, value, 0, table.states - 1) for value in values]
        envs.state[:, 0] = place.cast(indices, FLOAT64, name)
    elif name == "np_random":
        envs.streams[:] = place.cast(np.stack([stream_of(each) for each in values]), INT64, name)
        envs.seeds[:] = -1
    elif name in (*keywords, *_TIME_LIMIT, "render_mode"):
        if any(value is not values[0] and value != values[0] for value in values):
            raise ValueError(f"the envs of a batch share one {name}: give a single value")
        if name in keywords:
            envs.set_keywords(**{name: values[0]})
        else:
            setattr(envs, name, values[0])
    elif has_meaning(envs, name):
        raise refusal(envs, name)
    else:
        envs.tags[name] = list(values)


def has_meaning(envs: Envs, name: str) -> bool:
    """Whether the batch, its envs or their counterpart have that name. Any other is the user's."""
    known = (*envs.type.keywords, *_EPISODIC, *_TIME_LIMIT, "_elapsed_steps", "device")
    return name in known or name in envs.own_names or name in envs.type.counterpart_names


def refusal(envs: Envs, name: str) -> AttributeError:
    keywords = list(envs.type.keywords) if envs.table is None else []
    settable = [_state_name(envs), "np_random", *keywords]
    advice = f"these do: {', '.join(settable)}"
    if name in (*settable, *_TIME_LIMIT):
        advice = f"call set_attr({name!r}, ...)"
    elif name in ("step", "reset"):
        advice = "use a wrapper"
    return AttributeError(f"setting {name!r} would not change the native {envs.env_id}; {advice}")


def _state_name(envs: Envs) -> str:
    return "state" if envs.table is None else "s"


def _shared(envs: Envs, name: str) -> Any:
    if name in (*_SHARED, *_TIME_LIMIT):
        return getattr(envs, name.lstrip("_"))
    if name in ("observation_space", "action_space"):
        return getattr(envs, f"single_{name}")
    counterpart = envs.type.counterpart
    if (
        counterpart is not None
        and not name.startswith(("_", "np_random"))
        and name not in _EPISODIC
    ):
        value = getattr(counterpart, name, None)
        if (
            value is not None
            and value is not counterpart
            and callable(value) == (name in _PURE_METHODS)
        ):
            return value
    if name in envs.type.keywords:
        return envs.type.keywords[name]
    raise AttributeError(f"the native {envs.env_id} has no attribute {name!r}")
