"""A batch of games as a batch of their players: game g's player p is row g * players + p."""

import contextlib
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from pyacrl.arrays import BOOL, FLOAT32, HOST, Array, Place
from pyacrl.envs import masks
from pyacrl.envs.batch import EnvBatch, Vector
from pyacrl.envs.hosted.batch import NO_MASK, UNEXPECTED_MASK
from pyacrl.envs.players import game
from pyacrl.envs.tally import Tally, Totals


class PlayerEnvs(VectorEnv[Any, Any, Any]):
    """Its spaces are one player's. `call`, `get_attr` and `set_attr` go to each game."""

    def __init__(self, games: Vector) -> None:
        table: Any = games.single_observation_space
        self.games, self.num_envs = games, games.num_envs * table.shape[0]
        self.single_observation_space, self.single_action_space = table.observed, table.acted
        self.metadata, self.render_mode = games.metadata, games.render_mode

    def __getattr__(self, name: str) -> Any:
        if name not in ("call", "get_attr", "set_attr"):
            raise AttributeError(name)
        return getattr(self.games, name)

    def close_extras(self, **_: Any) -> None:
        self.games.close()


class _GameTally(Tally):
    def __init__(self, games: Tally, players: int) -> None:
        self._games, self._players = games, players

    def limit(self, steps: float | np.ndarray[Any, Any]) -> None:
        self._games.limit(steps[:: self._players] if isinstance(steps, np.ndarray) else steps)

    def take(self) -> Totals:
        return self._games.take()


class PlayerBatch(EnvBatch):
    """An absent player's steps are fillers. Its return is counted when its game ends."""

    has_gaps = True

    def __init__(self, games: EnvBatch) -> None:
        super().__init__(PlayerEnvs(games.envs))
        self.games, self.name, self.width = games, games.name, games.width
        self.widest, self.may_carry_on = games.widest, games.may_carry_on
        self.players, self.is_owned = games.observation_space.shape[0], games.is_owned
        self.tally = _GameTally(games.tally, self.players)
        self.scores, self.game_ends = np.zeros(self.num_envs), np.zeros(self.num_envs, BOOL)
        self._outcome = [np.zeros(games.num_envs, x) for x in (FLOAT32, BOOL, BOOL)]
        self._first_mask = games.observation_space.first_mask
        if games.make_copy:
            self.make_copy = self._copy

    def probe(self, seed: int) -> None:
        self.games.probe(seed)
        self.gives_masks = bool(self.games.observations[..., game.HAS_MASK].any())

    def prepare(self, place: Place, reads_masks: bool | None) -> None:
        self.reads_masks = reads_masks
        self.games.prepare(HOST, False)

    def reset(self, seed: int | None) -> None:
        self.games.reset(seed)
        self._observe()

    def step(self, actions: Array, rewards: Array, terminated: Array, truncated: Array) -> Array:
        games, (_, is_cut, is_over) = self.games, self._outcome
        self.fillers = self._absent if self._absent.any() else None
        moves = actions.astype(FLOAT32).reshape(games.num_envs, self.players, -1)
        last, tables = games.step(moves, *self._outcome), games.observations
        if last is not None:  # the games that have ended have begun again
            tables = np.where(is_over[:, None, None], last, tables)
        rows = tables.reshape(self.num_envs, -1)
        assert self.scores is not None and self.game_ends is not None
        rewards[:] = self.scores[:] = rows[:, game.REWARD]
        terminated[:], truncated[:] = rows[:, game.TERMINATED], rows[:, game.TRUNCATED]
        self.game_ends[:] = (is_over | is_cut).repeat(self.players)
        self._observe()
        return self._seen_in(rows) if truncated.any() else None

    def rest(self, is_done: Array) -> None:
        self.games.rest(is_done.reshape(-1, self.players).all(1))

    def end_rollout(self) -> None:
        self.games.end_rollout()

    def resume(self) -> None:
        super().resume()
        self.games.resume()

    def pause(self) -> None:
        super().pause()
        self.games.pause()

    def was_moved(self) -> bool:
        return self.games.was_moved()

    @property
    def identity(self) -> set[int]:
        return self.games.identity

    @property
    def time_limit(self) -> int:
        return self.games.time_limit

    def edits(self) -> list[Any]:
        return self.games.edits()

    def guarding_files(self) -> contextlib.AbstractContextManager[bool]:
        return self.games.guarding_files()

    def _copy(self, count: int, seed: int, threads: int | None) -> Any:
        games = self.games.copy(count, seed, threads)
        return games and PlayerBatch(games)

    def _seen_in(self, rows: Array) -> Array:
        layout, columns = self.observation_layout, rows[:, game.OBSERVATION : self._first_mask]
        return columns.astype(layout.dtype).reshape(self.num_envs, *layout.shape)

    def _observe(self) -> None:
        rows = self.games.observations.reshape(self.num_envs, -1)
        self.observations, self._absent = self._seen_in(rows), rows[:, game.ACTS_NEXT] == 0
        if self.reads_masks is None and rows[:, game.HAS_MASK].any():
            raise ValueError(UNEXPECTED_MASK)
        if not self.reads_masks:
            return
        if (rows[:, game.ACTS_NEXT] > rows[:, game.HAS_MASK]).any():
            raise ValueError(NO_MASK)
        self.masks = rows[:, self._first_mask :] != 0
        if (stuck := masks.allow_nothing(self.masks, self.action_layout)).any():
            number, player = divmod(stuck.argmax(), self.players)
            raise ValueError(f"the mask of player {player} in game {number} allows no action")
