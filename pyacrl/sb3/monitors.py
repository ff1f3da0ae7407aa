"""Keeps SB3's own Monitors up to date with steps that never passed through them."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, cast

import gymnasium
from stable_baselines3.common.monitor import Monitor

from pyacrl.arrays import Array
from pyacrl.envs.hosted.infos import Info

AnyMonitor = Monitor[Any, Any]


class _Ending(gymnasium.Env[Any, Any]):
    """Plays back the last step of an episode."""

    def __init__(self, reward: float, info: Info) -> None:
        self._outcome = None, reward, True, False, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        return self._outcome

    def reset(self, **_: Any) -> tuple[Any, Info]:
        return None, {}


def new_monitor(env_id: str, filename: str | None) -> AnyMonitor:
    placeholder = _Ending(0.0, {})
    placeholder.spec = cast(Any, SimpleNamespace(id=env_id))  # for the file's header
    return Monitor(placeholder, filename)


def record_step(
    monitors: Sequence[AnyMonitor], rewards: Array, ended: list[int], infos: list[Info]
) -> None:
    """One step of every env. The infos of those that ended get their `episode`."""
    for monitor, reward in zip(monitors, rewards.tolist(), strict=True):
        monitor.rewards.append(reward)
        monitor.total_steps += 1
    for env in ended:
        _end_episode(monitors[env], infos[env])


def record_rollout(monitors: Sequence[AnyMonitor], rewards: Array, dones: Array) -> list[Info]:
    """[T, N] steps at once. Returns an info for each episode, in the order that they ended."""
    columns, starts, infos = rewards.T.tolist(), [0] * len(monitors), list[Info]()
    for t, env in zip(*(each.tolist() for each in dones.nonzero()), strict=True):
        monitors[env].rewards += columns[env][starts[env] : t + 1]
        starts[env] = t + 1
        infos.append({})
        _end_episode(monitors[env], infos[-1])
    for monitor, column, start in zip(monitors, columns, starts, strict=True):
        monitor.rewards += column[start:]
        monitor.total_steps += len(column)
    return infos


def _end_episode(monitor: AnyMonitor, info: Info) -> None:
    """Takes the last step back and replays it, so that the Monitor's own code files the episode."""
    env, monitor.env = monitor.env, _Ending(monitor.rewards.pop(), info)
    monitor.total_steps -= 1
    try:
        monitor.step(None)
        monitor.reset()
    finally:
        monitor.env = env
