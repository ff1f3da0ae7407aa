"""What is measured, against whom, and the ratio to reach.

To add a suite, add an entry to SUITES and, if its work is new, a function under contenders/.
"""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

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
    target: float | None = None
    agents: int = 1  # that each do that work
    recurrent: str | None = (
        None  # then actor and critic share all layers, and a rollout is a sequence
    )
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


@dataclass(frozen=True)
class Contender:
    name: str
    setup: str  # "module.function" under contenders/
    needs: tuple[str, ...] = ()  # skipped where one of these modules is not installed
    jax: bool = False  # runs under --jax-python
    only_env: str | None = None


@dataclass(frozen=True)
class Suite:
    workloads: list[Workload]
    contenders: list[Contender]  # pyacrl comes first
    reference: str | None = None  # the peer that targets refer to; None: the fastest
    per_call: bool = False  # report the time of a call instead of steps per second
    flops: bool = False  # report pyacrl's share of the sgemm rate


PPO = [
    # name, env, envs, steps, epochs, minibatch
    Workload("small", "CartPole-v1", 4, 128, 4, 128, target=3),
    Workload("default", "Pendulum-v1", 1, 2048, 10, 64, target=3),
    Workload("wide", "CartPole-v1", 1024, 32, 4, 4096, target=3),
    Workload("lean", "Pendulum-v1", 4, 1024, 2, 256, activation="relu", target=4.2),
    Workload("big", "Acrobot-v1", 256, 64, 4, 4096, hidden=(256, 256), target=1.25),
]


def remembering(name: str, cell: str, size: int, *shape: int, **others: Any) -> Workload:
    """A memory, then one ReLU layer of the same size. `shape` is envs, steps, epochs, minibatch."""
    layers = {"hidden": (size,), "activation": "relu", "recurrent": cell, "recurrent_size": size}
    return Workload(name, "CartPole-v1", *shape, **layers, **others)


MEMORY = [
    remembering("gru", "gru", 128, 64, 128, 4, 2048, target=2),
    remembering("lstm", "lstm", 64, 16, 32, 4, 256, target=3),
    remembering("mingru", "mingru", 64, 256, 32, 4, 2048, recurrent_layers=2, target=2),
    remembering("narrow-gru", "gru", 20, 1024, 16, 4, 4096, target=2),
    remembering("wide-lstm", "lstm", 512, 32, 64, 4, 1024, target=2),
    remembering("long-lstm", "lstm", 100, 4, 512, 4, 1024, target=2),
]
SB3_PPO = Contender("Stable-Baselines3", "with_sb3.ppo", ("stable_baselines3",))

SUITES = {
    "ppo": Suite(
        PPO,
        [
            Contender("pyacrl", "with_pyacrl.ppo"),
            SB3_PPO,
            Contender("rejax", "with_rejax.ppo", ("rejax",), jax=True),
        ],
        reference="rejax",
        flops=True,
    ),
    "torch": Suite(
        [replace(workload, target=1.5 if workload.name == "big" else 2) for workload in PPO],
        [Contender("pyacrl (torch)", "with_pyacrl.ppo_torch"), SB3_PPO],
        flops=True,
    ),
    "memory": Suite(
        MEMORY,
        [
            Contender("pyacrl", "with_pyacrl.ppo"),
            Contender("JAX", "with_jax.recurrent_ppo", ("jax", "optax"), jax=True),
        ],
        flops=True,
    ),
    "layers": Suite(
        [Workload("96-48", "CartPole-v1", 256, 32, 4, 2048, hidden=(96, 48))],
        [
            Contender("tanh", "with_pyacrl.ppo"),
            *(
                Contender(name, f"with_pyacrl.{name}")
                for name in ("elu", "silu", "gelu", "layer_norm")
            ),
        ],
    ),
    "population": Suite(
        [replace(PPO[0], name="32-small", agents=32)],
        [
            Contender("pyacrl", "with_pyacrl.population"),
            Contender("rejax under vmap", "with_rejax.population", ("rejax",), jax=True),
        ],
        flops=True,
    ),
    "a2c": Suite(
        [Workload("cartpole", "CartPole-v1", 8, 5, target=50)],
        [Contender("pyacrl", "with_pyacrl.a2c"), replace(SB3_PPO, setup="with_sb3.a2c")],
    ),
    "trpo": Suite(
        [Workload("cartpole", "CartPole-v1", 8, 256, target=10)],
        [
            Contender("pyacrl", "with_pyacrl.trpo"),
            Contender("sb3-contrib", "with_sb3.trpo", ("sb3_contrib",)),
        ],
    ),
    "mujoco": Suite(
        [Workload("halfcheetah", "HalfCheetah-v5", 1, 2048, 10, 64, target=10)],
        [
            Contender("pyacrl", "with_pyacrl.ppo", ("mujoco",)),
            replace(SB3_PPO, needs=("stable_baselines3", "mujoco")),
        ],
    ),
    "step": Suite(
        [
            Workload(
                f"{env.lower()}-{num_envs}",
                f"{env}-v1",
                num_envs,
                target=10 if env == "CartPole" or num_envs == 8 else 30,
            )
            for env in ("CartPole", "Pendulum", "Acrobot")
            for num_envs in (8, 256, 4096)
        ],
        [
            Contender("pyacrl", "with_pyacrl.step"),
            Contender("EnvPool", "with_envpool.step", ("envpool",)),
            Contender("Gymnasium NumPy", "with_gymnasium.step_numpy", only_env="CartPole-v1"),
            Contender("Gymnasium sync", "with_gymnasium.step_sync"),
        ],
    ),
    "gae": Suite(
        [
            Workload(f"{n_steps}x{num_envs}", num_envs=num_envs, n_steps=n_steps, target=3)
            for n_steps, num_envs in ((128, 4), (2048, 1), (128, 4096))
        ],
        [
            Contender("pyacrl", "with_pyacrl.gae"),
            Contender("JAX scan", "with_jax.gae", ("jax", "optax"), jax=True),
            replace(SB3_PPO, setup="with_sb3.gae"),
        ],
        reference="JAX scan",
        per_call=True,
    ),
}

# Trained with equal settings until the greedy return reaches Gymnasium's threshold for the env.
SOLVE = [Workload(env, env, 8, 128, 10, 256) for env in ("CartPole-v1", "Acrobot-v1")]

SGEMM_SIZE = 2048
SGEMM = Contender("sgemm", "with_torch.sgemm")

GPU_ENVS = (4096, 16384, 65536, 262144)
GPU_GAE_STEPS = 128
GPU_LONG_GAE = ((2048, 1), (65536, 4))


def gpu_ppo(num_envs: int) -> Workload:
    """32 steps, then 4 epochs of 4 minibatches."""
    return Workload("gpu", "CartPole-v1", num_envs, 32, 4, num_envs * 32 // 4)
