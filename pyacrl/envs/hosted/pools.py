"""Envs that step in a library's own threads: EnvPool's and ale-py's."""

import inspect
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from pyacrl import checks, extras, machine
from pyacrl.arrays import Array
from pyacrl.envs.batch import EnvBatch, EnvsMoved, Vector
from pyacrl.envs.hosted.halves import Halves
from pyacrl.envs.hosted.scores import FromInfos, Step
from pyacrl.envs.hosted.vector import VectorBatch

_SEEDS = 2**31 - 1  # both libraries take them as 32-bit integers
# What ale-py would do to rewards and endings, out of our sight.
_NO_AIDS = {"reward_clipping": False, "episodic_life": False, "life_loss_info": False}


def is_pool(envs: Vector) -> bool:
    return any(kind.__module__.startswith("envpool.") for kind in type(envs.unwrapped).__mro__)


def is_atari(env: object) -> bool:
    return isinstance(env, str) and env.removeprefix("ale_py:").startswith("ALE/")


def _require_lockstep(name: str, settings: dict[str, Any], count: int) -> None:
    if settings.get("batch_size", 0) not in (0, count):
        raise ValueError(f"{name} must step all its envs at once: omit batch_size")
    if settings.get("max_num_players", 1) > 1:
        raise ValueError(f"{name} has several players, and an agent plays one")


def _envs_own(info: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in info.items() if k not in ("env_id", "players", "elapsed_step")}


class _PoolScores(FromInfos):
    def take(self, step: Step) -> tuple[Array, Array]:
        return step.info["reward"], (step.info["terminated"] > 0) | step.truncated


class PoolBatch(VectorBatch):
    def __init__(self, envs: Vector) -> None:
        pool: Any = envs.unwrapped
        self._pool, config = pool, pool.config
        hides_score = config.get("reward_clip") or config.get("episodic_life")
        super().__init__(envs, _PoolScores() if hides_score else None)
        _require_lockstep(self.name, config, envs.num_envs)
        self.make_copy = self._copy if envs is self._pool else None
        self._elapsed: Array = 0
        self._is_checked = True

    @property
    def time_limit(self) -> int:
        return limit if (limit := self._pool.config["max_episode_steps"]) < _SEEDS else 0

    def pause(self) -> None:
        super().pause()
        self._is_checked = False

    def _last_infos(self, info: dict[str, Any]) -> Any:
        return _envs_own(info)

    def _copy(self, count: int, seed: int, threads: int | None) -> EnvBatch:
        spec, changes = self._pool.spec, {"num_envs": count, "batch_size": count, "env_seed": []}
        changes |= {"seed": seed % 2**30, "episodic_life": False}
        config = spec.config._replace(
            **{k: v for k, v in changes.items() if k in self._pool.config}
        )
        return PoolBatch(type(self._pool)(type(spec)(config))).owned()

    def _start(self, seed: int | None) -> Any:
        self._elapsed, self._is_checked = 0, True
        return self.envs.reset()  # a pool is seeded when it is made

    def _send(self, actions: Array) -> Any:
        """A pool shows nothing of where it stands until it has stepped."""
        outcome = self.envs.step(actions)
        before, self._elapsed = self._elapsed, outcome[-1].get("elapsed_step")
        if not self._is_checked and self._elapsed is not None:
            has_jumped = self._elapsed != before + 1
            if (has_jumped if self._ended is None else has_jumped & ~self._ended).any():
                raise EnvsMoved
        self._is_checked = True
        return outcome


class _Emulators:
    """Stands in for the `ale` of ale-py's vector env while that is ours to step.

    These emulators play whole games for their true rewards. The clipping and the endings at lost
    lives that the env was made with are added here.
    """

    def __init__(self, base: Any, aids: dict[str, bool] | None) -> None:
        """With `aids`, the env is our own and was made without them, so its emulators serve."""
        if base.spec is None:
            raise ValueError(
                "an AtariVectorEnv does not tell whether it clips rewards, so the game's score is "
                "unknown: make it with gymnasium.make_vec('ale_py:ALE/...', num_envs, ...)"
            )
        parameters = inspect.signature(type(base)).parameters
        self.settings = {k: base.spec.kwargs.get(k, p.default) for k, p in parameters.items()}
        self.settings |= {"num_envs": base.num_envs} | (aids or {})
        self._clips, *on_lives = (self.settings[name] for name in _NO_AIDS)
        self._base, self._ends_at_lives = base, any(on_lives)
        self._ale = base.ale if aids else type(base)(**self.settings | _NO_AIDS).ale
        self._theirs, self.moves, self.is_own = self if aids else base.ale, 0, bool(aids)
        self.detach()

    def split(self, batch: EnvBatch, landing: Array) -> None:
        middle, settings = batch.num_envs // 2, self.settings | _NO_AIDS
        del self._ale  # first, for its memory
        sizes = [{"num_envs": n, "batch_size": 0} for n in (middle, batch.num_envs - middle)]
        early, late = (type(self._base)(**settings | size).ale for size in sizes)
        self._ale = Halves(early, late, middle, batch, landing)

    def send(self, actions: Array, strengths: Array) -> None:
        self._ale.send(actions, strengths)

    def attach(self) -> None:
        self._base.ale = self

    def detach(self) -> None:
        self._base.ale = self._theirs

    def restart(self) -> None:
        pass

    def reset(self, indices: Array, seeds: Array) -> Any:
        observations, info = self._ale.reset(indices, np.where(seeds < 0, seeds, seeds % _SEEDS))
        self._lives, self.moves = info["lives"].copy(), self.moves + 1
        return observations, info

    def recv(self) -> Any:
        observations, rewards, terminated, truncated, info = self._ale.recv()
        self._paid, self._is_over = rewards.copy(), terminated | truncated
        lives, self._lives = self._lives, info["lives"].copy()
        self.moves += 1
        if self._ends_at_lives:
            terminated = terminated | ((self._lives < lives) & (self._lives > 0))
        return (
            observations,
            rewards.clip(-1, 1) if self._clips else rewards,
            terminated,
            truncated,
            info,
        )

    def take(self, step: Step) -> tuple[Array, Array]:
        return self._paid, self._is_over


class AtariBatch(VectorBatch):
    _landing: Array | None = None

    def __init__(self, envs: Vector, aids: dict[str, bool] | None = None) -> None:
        self._base: Any = envs.unwrapped
        _require_lockstep(type(self._base).__name__, vars(self._base), envs.num_envs)
        self._emulators = _Emulators(self._base, aids)
        super().__init__(envs, self._emulators)
        self.make_copy = self._copy if envs is self._base else None

    @property
    def time_limit(self) -> int:
        return int(self._emulators.settings["max_num_frames_per_episode"])

    def land_in(self, rows: Array) -> None:
        self._landing = rows

    def stagger(self) -> Array | None:
        """With a thread for each game, no core waits for another's turn."""
        emulators, is_plain = self._emulators, self._mode is AutoresetMode.SAME_STEP
        is_plain &= emulators.is_own and not self._base.continuous and self._landing is not None
        if not (is_plain and self.num_envs > emulators.settings["num_threads"] > 0):
            return None
        emulators.split(self, self._landing)
        return np.arange(self.num_envs // 2)

    def _last_infos(self, info: dict[str, Any]) -> Any:
        """In same-step mode, ale-py tells only of the game that follows."""
        return {} if self._mode is AutoresetMode.SAME_STEP else _envs_own(info)

    def _copy(self, count: int, seed: int, threads: int | None) -> EnvBatch:
        sizes = {"num_envs": count, "batch_size": 0, "num_threads": _threads(threads, count)}
        settings = self._emulators.settings | sizes | _NO_AIDS
        envs = type(self._base)(**settings)
        envs.spec = gymnasium.envs.registration.EnvSpec(self.name, kwargs=settings)
        return AtariBatch(envs, {name: self._emulators.settings[name] for name in _NO_AIDS}).owned()

    def _start(self, seed: int | None) -> Any:
        return self.envs.reset(seed=None if seed is None else seed % (_SEEDS - self.num_envs))


def open_pool(
    env_id: object, count: int, threads: int | None, seed: int, /, **keywords: Any
) -> Vector:
    if not isinstance(env_id, str):
        raise TypeError("vectorization_mode='envpool' needs an id, not a function")
    envpool = extras.require("envpool", "envpool")
    checks.choice("EnvPool env", env_id, envpool.list_all_envs())
    pool: Vector = envpool.make_gymnasium(
        env_id, num_envs=count, num_threads=_threads(threads, count), seed=seed % 2**30, **keywords
    )
    return pool


def open_atari(env_id: str, count: int, threads: int | None, /, **keywords: Any) -> EnvBatch:
    """ale-py's defaults are the standard ones: no-ops, 4 frames a step, 4 grey 84x84 stacked."""
    settings: Any = {
        "num_threads": _threads(threads, count),
        "autoreset_mode": AutoresetMode.SAME_STEP,
    }
    aids = {name: keywords.get(name, name == "reward_clipping") for name in _NO_AIDS}
    envs = gymnasium.make_vec(env_id, count, **settings | keywords | _NO_AIDS)
    return AtariBatch(envs, aids).owned()


def _threads(threads: int | None, count: int) -> int:
    return min(machine.thread_count(threads), count)
