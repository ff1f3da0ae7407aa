"""Times a user's network as policy= and as encoder=, each with and without compile=True."""

import statistics
import time
from typing import Any

from torch import Tensor, nn

import pyacrl

SETTINGS: dict[str, Any] = {"num_envs": 64, "n_steps": 32, "batch_size": 512, "n_epochs": 4}
STEPS, TURNS = 8192, 7


def body() -> nn.Module:
    layers = nn.Linear(4, 64), nn.LayerNorm(64), nn.Mish(), nn.Linear(64, 64), nn.Mish()
    return nn.Sequential(*layers)


class Own(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body, self.heads = body(), nn.Linear(64, 3)

    def forward(self, observations: Tensor) -> Any:
        return self.heads(self.body(observations)).split(2, 1)


def main() -> None:
    agents = {}
    for compiles in (False, True):
        for network in ({"policy": Own()}, {"encoder": body(), "hidden": ()}):
            agent = pyacrl.PPO("CartPole-v1", compile=compiles, **network, **SETTINGS)
            agents[f"{next(iter(network))}=, compile={compiles}"] = agent.learn(STEPS)
    rates: dict[str, list[float]] = {name: [] for name in agents}
    for _ in range(TURNS):
        for name, agent in agents.items():
            start = time.perf_counter()
            agent.learn(STEPS)
            rates[name].append(STEPS / (time.perf_counter() - start))
    for name, each in rates.items():
        print(f"{name}: {statistics.median(each):,.0f} steps/s")


if __name__ == "__main__":
    main()
