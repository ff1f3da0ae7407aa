"""Plain torch: a matrix product, and a network of a user's own."""

from typing import Any

import torch
from torch import nn

import pyacrl
from benchmarks import machine
from benchmarks.timing import Job, repeat
from benchmarks.workloads import Workload


def sgemm(size: int) -> Job:
    """The limit on any network's speed on this machine."""
    torch.set_num_threads(machine.core_count())
    left, right, product = torch.randn(3, size, size)
    return repeat(lambda: torch.mm(left, right, out=product))


def _body() -> nn.Module:
    return nn.Sequential(
        nn.Linear(4, 64), nn.LayerNorm(64), nn.Mish(), nn.Linear(64, 64), nn.Mish()
    )


class _Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body, self.heads = _body(), nn.Linear(64, 3)

    def forward(self, observations: torch.Tensor) -> Any:
        return self.heads(self.body(observations)).split(2, 1)


def own_module(workload: Workload, keyword: str, compile: bool) -> Job:
    network = {"policy": _Policy()} if keyword == "policy" else {"encoder": _body(), "hidden": ()}
    settings = {"num_envs": workload.num_envs, "seed": 0, "device": "cpu", **workload.settings}
    agent = pyacrl.PPO(workload.env_id, compile=compile, **network, **settings)
    return lambda rollouts: agent.learn(rollouts * workload.steps)


def own_module_in_sb3(workload: Workload) -> Job:
    from benchmarks.contenders import with_sb3

    def extractor(_: Any) -> nn.Module:
        body = _body()
        body.features_dim = 64
        return body

    return with_sb3.training(workload, network={"features_extractor_class": extractor})
