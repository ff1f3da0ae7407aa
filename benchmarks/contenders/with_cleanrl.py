"""examples/cleanrl_style_ppo.py, on pyacrl's envs and GAE or on Gymnasium's and a loop in torch."""

from types import SimpleNamespace
from typing import Any

import gymnasium
import torch

import pyacrl
from benchmarks.timing import Job
from examples import cleanrl_style_ppo as example


def script(num_envs: int, num_steps: int, is_native: bool) -> Job:
    make_vec, gae = (pyacrl.make_vec, pyacrl.gae) if is_native else (_make_vec, _gae)
    example.pyacrl = SimpleNamespace(make_vec=make_vec, gae=gae, RolloutBuffer=pyacrl.RolloutBuffer)
    shape = {"num_envs": num_envs, "num_steps": num_steps, "log_every": 0}
    return lambda units: example.train(
        example.Args(total_timesteps=units * num_envs * num_steps, **shape)
    )


def _make_vec(env_id: str, num_envs: int, **vector_kwargs: Any) -> Any:
    return gymnasium.make_vec(env_id, num_envs, "sync", vector_kwargs)


def _gae(*arrays: Any, gamma: float, gae_lambda: float) -> tuple[Any, Any]:
    rewards, values, following, terminated, truncated, finals = map(torch.as_tensor, arrays)
    advantages, later = torch.zeros_like(rewards), torch.zeros_like(following)
    for t in reversed(range(len(rewards))):
        future = torch.where(truncated[t], finals[t], following) * ~terminated[t]
        carried = gae_lambda * later * ~(terminated[t] | truncated[t])
        advantages[t] = later = rewards[t] + gamma * (future + carried) - values[t]
        following = values[t]
    return advantages.numpy(), (advantages + values).numpy()
