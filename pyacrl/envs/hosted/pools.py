"""Envs that step in a library's own threads: EnvPool's and ale-py's."""

from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode

from pyacrl import checks, extras, machine
from pyacrl.envs.batch import Vector
from pyacrl.envs.hosted.vector import VectorBatch


def is_pool(envs: Vector) -> bool:
    return any(kind.__module__.startswith("envpool.") for kind in type(envs.unwrapped).__mro__)


def is_atari(env: object) -> bool:
    return isinstance(env, str) and env.removeprefix("ale_py:").startswith("ALE/")


class PoolBatch(VectorBatch):
    def __init__(self, envs: Vector) -> None:
        super().__init__(envs)
        base: Any = envs.unwrapped
        settings = base.config if is_pool(envs) else vars(base)
        if settings.get("batch_size", 0) not in (0, envs.num_envs):
            raise ValueError(f"{self.name} must step all its envs at once: omit batch_size")
        if settings.get("max_num_players", 1) > 1:
            raise ValueError(f"{self.name} has several players, and an agent plays one")

    def _start(self, seed: int | None) -> Any:
        # EnvPool is seeded when it is made.
        return self.envs.reset() if is_pool(self.envs) else self.envs.reset(seed=seed)


def open_pool(env_id: object, count: int, threads: int | None, seed: int) -> Vector:
    if not isinstance(env_id, str):
        raise TypeError("vectorization_mode='envpool' needs an id, not a function")
    envpool = extras.require("envpool", "envpool")
    checks.choice("EnvPool env", env_id, envpool.list_all_envs())
    threads = min(machine.thread_count(threads), count)
    pool: Vector = envpool.make_gymnasium(
        env_id, num_envs=count, num_threads=threads, seed=seed % 2**30
    )
    return pool


def open_atari(env_id: str, count: int, threads: int | None, clips_rewards: bool) -> Vector:
    """ale-py's defaults are the standard ones: no-ops, 4 frames a step, 4 grey 84x84 stacked."""
    return gymnasium.make_vec(
        env_id,
        count,
        num_threads=min(machine.thread_count(threads), count),
        autoreset_mode=AutoresetMode.SAME_STEP,
        reward_clipping=clips_rewards,
    )
