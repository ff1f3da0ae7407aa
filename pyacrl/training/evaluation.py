"""Whole episodes of a fixed policy."""

import contextlib
import logging
import math
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from pyacrl import checks
from pyacrl.arrays import BOOL, FLOAT32, FLOAT64, HOST, Array, to_numpy
from pyacrl.config import Config
from pyacrl.envs.batch import EnvBatch
from pyacrl.envs.compiled.jit.refusal import CompileError
from pyacrl.envs.hosted.local import LocalBatch
from pyacrl.envs.native.batch import NativeBatch
from pyacrl.envs.opening import EnvLike, is_native, open_batch
from pyacrl.training.copies import Copies, own_global_streams
from pyacrl.training.inference import Player, require_sound
from pyacrl.training.metrics import Progress
from pyacrl.training.trainer import Trainer

logger = logging.getLogger("pyacrl")

_SILENCE = 3.0  # seconds before the first word of progress
_ENDLESS = 100_000  # steps, where neither a time limit nor training shows longer episodes
_NEEDS_ENV = "pass evaluate() an env of its own as env="


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The episodes that `Agent.evaluate` played."""

    returns: np.ndarray[Any, Any]
    """Each episode's undiscounted return, in the env's own rewards."""
    lengths: np.ndarray[Any, Any]
    """Each episode's number of steps."""
    info: dict[str, float] = field(default_factory=dict)
    """The mean of each number in the episodes' last `info`."""

    @property
    def mean(self) -> float:
        """The mean of the returns."""
        return float(self.returns.mean())

    @property
    def std(self) -> float:
        """The standard deviation of the returns."""
        return float(self.returns.std())

    def __repr__(self) -> str:
        return f"Evaluation(mean={self.mean:.2f}, std={self.std:.2f}, episodes={len(self.returns)})"


class Evaluator:
    """Finds envs to play on, and keeps the playing from disturbing training."""

    def __init__(self, trainer: Trainer, progress: Progress, config: Config, env: EnvLike) -> None:
        self._trainer, self._progress, self._config, self._env = trainer, progress, config, env
        self._critic_only = trainer.learner.network.critic_only
        self._last_cut = math.inf, 0  # steps and episodes, when the training envs were last played
        self._copies = Copies(trainer.batch, trainer.learner, config.threads)
        self._compiled: tuple[EnvLike | None, Copies | None] = None, None  # the last eval_env

    def __call__(
        self,
        episodes: int,
        env: EnvLike | None,
        deterministic: bool,
        seed: int,
        max_steps: int | None,
        is_learning: bool,
    ) -> Evaluation:
        episodes, seed = (
            checks.integer("episodes", episodes),
            checks.integer("seed", seed, 0, 2**64),
        )
        own, learner = self._trainer.batch, self._trainer.learner
        with contextlib.ExitStack() as undo:
            if own.is_paused and (
                own.core is None or learner.network.core is None or env is not None
            ):
                undo.enter_context(own_global_streams(seed, learner.network.device))
            with own.guarding_files() as has_files:
                batch = self._open(env, episodes, seed, has_files, is_learning)
                if shared := batch.identity & own.identity:
                    self._cut_episodes(is_learning)
                else:
                    undo.callback(batch.close)
                if has_files and not shared:  # some envs open theirs at the first reset
                    batch.probe(seed)
            try:
                require_same_spaces(batch, own)
                if batch is own:
                    undo.callback(own.prepare, learner.buffer.place, own.reads_masks)
                undo.enter_context(batch.evaluating(own.statistics()))
                is_masked = learner.buffer.is_masked
                batch.prepare(HOST, is_masked)
                if env is not None and self._config.action_masks and not is_masked:
                    batch.probe(seed)
                    batch.prepare(HOST, batch.gives_masks)
                player = Player(learner.network, batch, is_masked)
                limit = (
                    self._step_limit(batch)
                    if max_steps is None
                    else checks.integer("max_steps", max_steps)
                )
                return run_episodes(batch, player, deterministic, episodes, seed, limit)
            except Exception as error:
                error.add_note(f"while evaluating on {batch.name}")
                raise

    def _open(
        self, env: EnvLike | None, episodes: int, seed: int, has_files: bool, is_learning: bool
    ) -> EnvBatch:
        own, threads = self._trainer.batch, self._config.threads
        if env is None or (env is self._env and own.make_copy is None):
            return self._copies.open(episodes, self._usual_length, seed, has_files) or own
        if env is self._compiled[0] and (copies := self._compiled[1]):
            with contextlib.suppress(CompileError):  # the function has come to make another env
                if batch := copies.open(episodes, self._usual_length, seed, has_files):
                    return batch
        count = min(episodes, NativeBatch.width if is_native(env, "auto") else 1)
        batch = open_batch(env, "auto", count, seed, threads, critic_only=self._critic_only)
        # What is played on the way is played often, which repays compiling it too.
        is_like_own = self._config.vectorization_mode == "jit" and batch.name == own.name
        if is_learning and is_like_own and env is not self._compiled[0] and _is_new(batch):
            self._compiled = env, None
            with contextlib.suppress(CompileError):
                with contextlib.closing(open_batch(env, "jit", 1, seed, threads)) as original:
                    self._compiled = env, Copies(original, self._trainer.learner, threads)
                batch.close()
                return self._open(env, episodes, seed, has_files, False)
        return batch

    @property
    def _usual_length(self) -> float:
        """Of an episode in training, or 0."""
        return float(np.nan_to_num(getattr(self._progress.metrics, "episode_length", 0)))

    def _cut_episodes(self, is_learning: bool) -> None:
        """Playing the training envs themselves ends the episodes that they are in."""
        now, name = (self._progress.steps, self._progress.episodes), self._trainer.batch.name
        if is_learning:
            raise ValueError(f"{name} cannot be copied, and is being trained on: {_NEEDS_ENV}")
        if now[0] > self._last_cut[0] and now[1] == self._last_cut[1]:
            raise ValueError(
                f"{name} cannot be copied, and playing it resets its episodes before training has "
                f"seen one end: {_NEEDS_ENV}"
            )
        self._last_cut = now
        self._trainer.collector.restart()

    def _step_limit(self, batch: EnvBatch) -> int:
        return int(max(_ENDLESS, batch.time_limit, 10 * self._usual_length))


def _is_new(batch: EnvBatch) -> bool:
    """Whether it is a Python env that was just made, and that nobody watches."""
    is_local = isinstance(batch, LocalBatch) and not batch.identity & batch.envs.borrowed
    return is_local and batch.make_copy is not None and not batch.envs.render_mode


def require_same_spaces(batch: EnvBatch, trained_on: EnvBatch) -> None:
    def sizes(each: EnvBatch) -> list[Any]:
        layouts = each.observation_layout, each.action_layout
        return [(x.shape, x.choices, x.components, x.parts) for x in layouts] + [layouts[0].start]

    if sizes(batch) != sizes(trained_on):
        raise ValueError(f"the spaces of {batch.name} differ from those of {trained_on.name}")


class EpisodeNoise:
    """A SplitMix64 stream for each episode, so that its actions do not depend on its neighbours."""

    def __init__(self, first_seed: int, count: int) -> None:
        seeds = np.arange(count, dtype=np.uint64) + np.uint64(first_seed % 2**64)
        self._states = _mixed(seeds)[:, None]

    def gumbel(self, size: tuple[int, ...]) -> Array:
        return -np.log(-np.log(self._uniform(size)))

    def standard_normal(self, size: tuple[int, ...]) -> Array:
        return torch.special.ndtri(torch.from_numpy(self._uniform(size))).numpy()

    def _uniform(self, size: tuple[int, ...]) -> Array:
        """Never 0 or 1."""
        strides = np.arange(1, math.prod(size[1:]) + 1, dtype=np.uint64) * 0x9E3779B97F4A7C15
        states = self._states + strides
        self._states = states[:, -1:]
        return ((_mixed(states) >> 12) + 0.5).reshape(size) / 2**52


def _mixed(words: Array) -> Array:
    words = (words ^ words >> 30) * 0xBF58476D1CE4E5B9
    words = (words ^ words >> 27) * 0x94D049BB133111EB
    return words ^ words >> 31


def run_episodes(
    batch: EnvBatch, player: Player, is_greedy: bool, episodes: int, seed: int, max_steps: int
) -> Evaluation:
    """Episode i starts from seed + i, however many envs there are.

    Each env plays one episode a round. Taking the first ones to finish would favour short episodes.
    Here each player of a game has an episode of its own, until `_of_games` joins them.
    """
    count, place, players = batch.num_envs, batch.place, batch.players
    episodes *= players
    returns, lengths = np.zeros(episodes + count), np.zeros(episodes + count, np.int64)
    rows = [place.zeros(count, x) for x in (FLOAT64 if place is HOST else FLOAT32, BOOL, BOOL)]
    start, patience = time.monotonic(), _SILENCE
    batch.tally.clear()
    for first in range(0, episodes, count):
        batch.reset(seed + first // players)
        playing, starts = np.arange(first, first + count) < episodes, np.ones(count, bool)
        random: Any = None if is_greedy else EpisodeNoise(seed + first, count)
        paid, taken = returns[first : first + count], lengths[first : first + count]
        _leave_out(batch, playing)
        for step in range(max_steps):
            observations, masks = to_numpy(batch.observations), batch.masks
            require_sound(batch.observation_layout, observations)
            allowed = masks if masks is None else to_numpy(masks)
            actions = player.choose(observations, allowed, starts, random)
            batch.step(place.cast(actions, batch.action_layout.dtype, "actions"), *rows)
            rewards, terminated, truncated = map(to_numpy, rows)
            ends = terminated | truncated
            starts = ends if batch.fillers is None else ends | batch.fillers
            if batch.scores is not None:
                rewards, ends = batch.scores, batch.game_ends
            np.add(paid, rewards, paid, where=playing)
            if batch.fillers is not None:
                taken -= playing & batch.fillers
            if np.count_nonzero(ending := playing & ends):
                taken[ending] += step + 1
                playing &= ~ends
                if not playing.any():
                    break
                _leave_out(batch, playing)
            if time.monotonic() - start > patience:
                patience = 2 * (time.monotonic() - start)
                done = min(first + count, episodes) - playing.sum()
                logger.warning(
                    f"evaluating on {batch.name}: {done // players} of {episodes // players} "
                    f"episodes have ended, and the present ones are at step {step + 1:,}"
                )
        else:
            raise RuntimeError(
                f"an episode of {batch.name} had not ended after {max_steps:,} steps: "
                "give the env a time limit, or raise max_steps"
            )
    if not np.isfinite(returns).all():
        episode = np.flatnonzero(~np.isfinite(returns))[0] // players
        raise ValueError(f"{batch.name} gave a reward that is not finite in episode {episode}")
    info = {name: total / n for name, (total, n) in sorted(batch.tally.take().items())}
    return Evaluation(*_of_games(returns[:episodes], lengths[:episodes], players), info)


def _leave_out(batch: EnvBatch, playing: Array) -> None:
    batch.tally.limit(np.where(playing, math.inf, 0))
    batch.rest(~playing)


def _of_games(returns: Array, lengths: Array, players: int) -> tuple[Array, Array]:
    """The mean return of those who took part, and the most steps that one of them took."""
    if players == 1:
        return returns, lengths
    returns, lengths = returns.reshape(-1, players), lengths.reshape(-1, players)
    return returns.sum(1) / (lengths > 0).sum(1), lengths.max(1)
