"""Each algorithm's settings. These classes also yield the command line, so they import no torch."""

import dataclasses
import math
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from pyacrl import checks

Schedule = Literal["constant", "linear", "cosine"]

# Floats are at least 0 and integers at least 1, unless they are listed here.
_RANGES: dict[str, tuple[Any, Any]] = {
    "gamma": (0, 1),
    "gae_lambda": (0, 1),
    "log_std_init": (-10, 10),
    "optimizer_eps": (1e-30, 1),
    "max_grad_norm": (1e-30, math.inf),
    "clip_range": (1e-30, math.inf),
    "clip_range_vf": (1e-30, math.inf),
    "target_kl": (1e-30, math.inf),
    "total_steps": (1, 2**63 - 1),
    "seed": (0, 2**64 - 1),
    "verbose": (0, 2),
    "hidden": (1, 2**24 - 1),
}


@dataclass(frozen=True, kw_only=True)
class Config:
    """Settings that every algorithm has."""

    total_steps: int = 100_000
    """The run's budget of env steps. Schedules run over it, and learn() trains up to it."""
    num_envs: int = 1
    """Envs stepped side by side."""
    n_steps: int = 2048
    """Steps of each env in one rollout."""
    learning_rate: float = 3e-4
    """The optimiser's step size at the start."""
    learning_rate_schedule: Schedule = "constant"
    """How the learning rate falls to zero over total_steps."""
    gamma: float = 0.99
    """The discount."""
    gae_lambda: float = 0.95
    """0 trusts the critic after one step; 1 uses the rewards alone."""
    ent_coef: float = 0.0
    """Weight of the entropy bonus."""
    vf_coef: float = 0.5
    """Weight of the critic's squared error."""
    max_grad_norm: float | None = 0.5
    """Longer gradients are scaled down to this norm."""
    normalize_advantage: bool = True
    """Standardise each minibatch's advantages."""
    optimizer: Literal["adam", "rmsprop"] = "adam"
    """Adam has betas 0.9 and 0.999; RMSprop has alpha 0.99."""
    optimizer_eps: float = 1e-5
    """Added to the optimiser's denominator."""
    hidden: tuple[int, ...] = (64, 64)
    """Widths of the hidden layers."""
    activation: Literal["tanh", "relu"] = "tanh"
    """After each hidden layer."""
    shared: bool = False
    """Actor and critic share their hidden layers."""
    log_std_init: float = 0.0
    """Log of a Gaussian policy's first standard deviation."""
    normalize: bool = False
    """Normalise observations and rewards by running statistics."""
    seed: int | None = None
    """Fixes weights, envs, actions and shuffles. Without one, a fresh seed is drawn."""
    device: str = "auto"
    """cpu, cuda, cuda:1, mps; auto takes a GPU when the job is large enough to gain from it."""
    engine: Literal["auto", "fused", "torch"] = "auto"
    """auto takes the native fused engine wherever it computes the same thing."""
    precision: Literal["float32", "tf32", "bf16"] = "float32"
    """The lowest precision that matrix products may use."""
    cuda_graphs: bool = True
    """Capture the rollout and the update as CUDA graphs."""
    threads: int | None = None
    """CPU threads; by default, every core that the process may use."""
    verbose: int = 0
    """1 prints the choices made and a progress line each second."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = _checked(field.name, getattr(self, field.name), field.type)
            object.__setattr__(self, field.name, value)

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        checks.known_names("setting", settings, [field.name for field in dataclasses.fields(cls)])
        return cls(**settings)

    def samples_per_step(self) -> int:
        """How many samples one gradient is taken over."""
        return self.n_steps * self.num_envs

    def is_scheduled(self) -> bool:
        return any(v != "constant" for k, v in vars(self).items() if k.endswith("_schedule"))

    def scheduled(self, name: str, steps: int) -> float:
        """Setting `name` after `steps` env steps."""
        schedule, start = getattr(self, f"{name}_schedule"), float(getattr(self, name))
        done = min(steps / self.total_steps, 1)
        if schedule == "cosine":
            return start * (1 + math.cos(math.pi * done)) / 2
        return start * (1 - done) if schedule == "linear" else start


@dataclass(frozen=True, kw_only=True)
class A2CConfig(Config):
    """Advantage actor-critic: one gradient step per rollout."""

    n_steps: int = 5
    learning_rate: float = 7e-4
    gae_lambda: float = 1.0
    normalize_advantage: bool = False
    optimizer: Literal["adam", "rmsprop"] = "rmsprop"


@dataclass(frozen=True, kw_only=True)
class PPOConfig(Config):
    """Proximal policy optimisation: several epochs of clipped minibatch steps per rollout."""

    batch_size: int = 64
    """Samples in a minibatch."""
    n_epochs: int = 10
    """Passes over each rollout."""
    clip_range: float = 0.2
    """How far from 1 a probability ratio may go and still be rewarded."""
    clip_range_schedule: Schedule = "constant"
    """How the clip range falls to zero over total_steps."""
    clip_range_vf: float | None = None
    """How far a value may move in one update and still be rewarded."""
    target_kl: float | None = None
    """An update stops once a minibatch's approximate KL passes 1.5 times this."""

    def samples_per_step(self) -> int:
        return min(self.batch_size, super().samples_per_step())


CONFIGS: dict[str, type[Config]] = {"a2c": A2CConfig, "ppo": PPOConfig}


def _checked(name: str, value: Any, kind: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _checked(name, value, arguments[0])
    if origin is Literal:
        return checks.choice(name, value, arguments)
    if origin is tuple:
        if not isinstance(value, tuple | list):
            raise TypeError(f"{name} must be a tuple such as (64, 64), not {value!r}")
        return tuple(_checked(name, each, arguments[0]) for each in value)
    if kind is bool:
        return checks.flag(name, value)
    if kind is int:
        return checks.integer(name, value, *_RANGES.get(name, ()))
    if kind is float:
        if callable(value) and name in ("learning_rate", "clip_range"):
            raise TypeError(
                f"{name} must be a number; for a schedule, add {name}_schedule='linear'"
            )
        return checks.number(name, value, *_RANGES.get(name, ()))
    return str(value)
