"""The work that is timed."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from benchmarks.text import TIMES

GAMMA = 0.99
GAE_LAMBDA = 0.95

# Observation size and the number of the actor's outputs.
ENV_SIZES = {"CartPole-v1": (4, 2), "Pendulum-v1": (3, 1), "Acrobot-v1": (6, 3)}


@dataclass(frozen=True)
class Workload:
    """One unit of work, `n_steps` steps of `num_envs` envs: a rollout, or one call."""

    name: str
    env_id: str = ""
    num_envs: int = 1
    n_steps: int = 1
    n_epochs: int = 1
    batch_size: int | None = None  # None: the algorithm takes no minibatch settings
    hidden: tuple[int, ...] = (64, 64)
    activation: str = "tanh"
    agents: int = 1  # that each do that work
    recurrent: str | None = None  # then all layers are shared, and a rollout is a sequence
    recurrent_size: int = 64
    recurrent_layers: int = 1

    @property
    def steps(self) -> int:
        return self.agents * self.num_envs * self.n_steps

    @property
    def settings(self) -> dict[str, int]:
        """The trainer keywords that pyacrl and Stable-Baselines3 spell alike."""
        if self.batch_size is None:
            return {"n_steps": self.n_steps}
        return {"n_steps": self.n_steps, "n_epochs": self.n_epochs, "batch_size": self.batch_size}

    @property
    def memory(self) -> dict[str, Any]:
        """The keywords that pyacrl and the recurrent peer in JAX spell alike."""
        names = ("recurrent", "recurrent_size", "recurrent_layers") if self.recurrent else ()
        return {name: getattr(self, name) for name in names}

    @property
    def flops(self) -> int:
        """Actor and critic: a forward pass to collect, and three passes' worth in each epoch."""
        inputs, outputs = ENV_SIZES[self.env_id]
        weights = sum(a * b for n in (outputs, 1) for a, b in pairwise((inputs, *self.hidden, n)))
        if self.recurrent:
            size, gates = self.recurrent_size, {"lstm": 4, "gru": 3, "mingru": 2}[self.recurrent]
            products = self.recurrent_layers * (1 + (self.recurrent != "mingru")) - 1
            weights = gates * size * (inputs + products * size)
            weights += sum(a * b for a, b in pairwise((size, *self.hidden, outputs + 1)))
        return 2 * weights * (1 + 3 * self.n_epochs) * self.steps

    @property
    def cells(self) -> dict[str, str]:
        """For a table."""
        return {
            "Env": self.env_id.rpartition(":")[2].partition("-")[0],
            f"Envs {TIMES} steps": f"{self.num_envs:,} {TIMES} {self.n_steps:,}",
            f"Epochs {TIMES} batch": f"{self.n_epochs} {TIMES} {self.batch_size or self.steps:,}",
        }


PPO = [
    # name, env, envs, steps, epochs, minibatch
    Workload("small", "CartPole-v1", 4, 128, 4, 128),
    Workload("default", "Pendulum-v1", 1, 2048, 10, 64),
    Workload("wide", "CartPole-v1", 1024, 32, 4, 4096),
    Workload("lean", "Pendulum-v1", 4, 1024, 2, 256, activation="relu"),
    Workload("big", "Acrobot-v1", 256, 64, 4, 4096, hidden=(256, 256)),
]


def remembering(name: str, cell: str, size: int, *shape: int, **others: Any) -> Workload:
    """A memory, then one ReLU layer of the same size. `shape` is envs, steps, epochs, minibatch."""
    layers = {"hidden": (size,), "activation": "relu", "recurrent": cell, "recurrent_size": size}
    return Workload(name, "CartPole-v1", *shape, **layers, **others)


SMALL, DEFAULT, WIDE, LEAN, BIG = PPO
INVENTORY, KEY_DOOR = "inventory:Inventory", "key_door:make"  # of examples/envs
