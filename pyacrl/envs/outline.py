"""What can be known of an env before its settings are chosen."""

import contextlib
from typing import NamedTuple

import gymnasium
import numpy as np

from pyacrl.arrays import BOOL, FLOAT64, HOST
from pyacrl.envs.batch import EnvBatch
from pyacrl.envs.hosted import logs
from pyacrl.envs.hosted.local import LocalBatch, held_envs
from pyacrl.envs.hosted.streams import own_streams
from pyacrl.envs.opening import EnvLike, Keywords, named, open_batch, ready, takes_num_envs
from pyacrl.envs.players.batch import PlayerBatch
from pyacrl.envs.players.game import is_game
from pyacrl.envs.replay import any_actions
from pyacrl.spaces import Space

SHORT = 100  # steps
_EPISODES = 3


class Outline(NamedTuple):
    observation_space: Space
    action_space: Space
    num_envs: int | None = None  # None if there can be any number
    players: int = 1
    short_limit: int = 0  # a known time limit under `SHORT`, unless episodes end without it


def outline_of(env: EnvLike, mode: str, keywords: Keywords) -> Outline:
    """From an id or a function, one env is made and closed again.

    It is played only if it has a short time limit.
    """
    if (envs := ready(env)) is not None:
        return Outline(envs.single_observation_space, envs.single_action_space, envs.num_envs)
    if isinstance(env, gymnasium.Env):
        return Outline(env.observation_space, env.action_space, 1)
    mode = mode if mode == "envpool" else "auto"  # workers and compiling change no space
    maker = named(env)  # type: ignore[arg-type]
    other_logs, held = logs.open_logs(), held_envs(maker)
    with contextlib.closing(open_batch(env, mode, 1, 0, 1, keywords)) as batch:
        opened, limit = logs.open_logs() - other_logs, batch.time_limit
        is_spare = not (opened or batch.identity & held or is_game(env) or batch.envs.render_mode)
        if limit >= SHORT or (limit and is_spare and _ends_by_itself(batch, limit)):
            limit = 0
    spaces, players = (batch.observation_space, batch.action_space), batch.players
    batch = batch.games if isinstance(batch, PlayerBatch) else batch
    if is_game(env):
        is_free = False
    elif isinstance(batch, LocalBatch):
        # Copies of an env that keeps a file, such as a Monitor's, would write over each other.
        is_free = not (batch.identity & held or opened - logs.open_logs())
    else:
        is_free = isinstance(maker, str) or takes_num_envs(maker)
    return Outline(*spaces, None if is_free else batch.num_envs, players, limit)


def _ends_by_itself(batch: EnvBatch, limit: int) -> bool:
    """Whether no episode of some random play is cut short."""
    random = np.random.default_rng(0)
    rewards, terminated, truncated = (np.zeros(batch.num_envs, x) for x in (FLOAT64, BOOL, BOOL))
    with own_streams(0):
        batch.probe(0)
        batch.prepare(HOST, batch.gives_masks)
        batch.resume()
        batch.reset(0)
        for _ in range(_EPISODES * limit):
            batch.step(any_actions(batch, random), rewards, terminated, truncated)
            if (truncated & ~terminated).any():
                return False
    return True
