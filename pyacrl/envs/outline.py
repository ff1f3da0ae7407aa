"""What can be known of an env before its settings are chosen."""

import contextlib
from typing import NamedTuple

import gymnasium

from pyacrl.envs.hosted import logs
from pyacrl.envs.hosted.local import LocalBatch, held_envs
from pyacrl.envs.opening import EnvLike, Keywords, _named, _takes_num_envs, open_batch, ready
from pyacrl.envs.players.batch import PlayerBatch
from pyacrl.envs.players.game import is_game
from pyacrl.spaces import Space


class Outline(NamedTuple):
    observation_space: Space
    action_space: Space
    num_envs: int | None = None  # None if there can be any number
    players: int = 1
    time_limit: int = 0  # if one is known


def outline_of(env: EnvLike, mode: str, keywords: Keywords) -> Outline:
    """From an id or a function, one env is made and closed again. It is never reset."""
    if (envs := ready(env)) is not None:
        return Outline(envs.single_observation_space, envs.single_action_space, envs.num_envs)
    if isinstance(env, gymnasium.Env):
        return Outline(env.observation_space, env.action_space, 1)
    mode = mode if mode == "envpool" else "auto"  # workers and compiling change no space
    other_logs = logs.open_logs()
    with contextlib.closing(open_batch(env, mode, 1, 0, 1, keywords)) as batch:
        opened, time_limit = logs.open_logs() - other_logs, batch.time_limit
    maker = _named(env)  # type: ignore[arg-type]
    spaces, players = (batch.observation_space, batch.action_space), batch.players
    batch = batch.games if isinstance(batch, PlayerBatch) else batch
    if is_game(env):
        is_free = False
    elif isinstance(batch, LocalBatch):
        # Copies of an env that keeps a file, such as a Monitor's, would write over each other.
        is_free = not (batch.identity & held_envs(maker) or opened - logs.open_logs())
    else:
        is_free = isinstance(maker, str) or _takes_num_envs(maker)
    return Outline(*spaces, None if is_free else batch.num_envs, players, time_limit)
