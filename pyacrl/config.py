"""Each algorithm's settings. These classes also yield the command line, so they import no torch."""

import copy
import dataclasses
import json
import math
import numbers
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from pyacrl import checks

Schedule = Literal["constant", "linear", "cosine"]
RateSchedule = Literal["constant", "linear", "cosine", "adaptive"]

_ADAPTIVE_RATES = 1e-5, 1e-2  # the usual bounds in robotics

# Floats are at least 0 and integers at least 1, unless they are listed here.
_RANGES: dict[str, tuple[Any, Any]] = {
    "learning_rate": (0, 1),  # about how far one step moves each weight
    "min_learning_rate": (0, 1),
    "max_learning_rate": (0, 1),
    "warmup_steps": (0, 2**63 - 1),
    "gamma": (0, 1),
    "gae_lambda": (0, 1),
    "log_std_init": (-10, 10),
    "optimizer_eps": (1e-30, 1),
    "max_grad_norm": (1e-30, math.inf),
    "clip_range": (1e-30, math.inf),
    "clip_range_vf": (1e-30, math.inf),
    "target_kl": (1e-30, math.inf),
    "line_search_shrinking_factor": (1e-3, 0.999),
    "num_workers": (1, 1024),
    "total_steps": (1, 2**63 - 1),
    "seed": (0, 2**64 - 1),
    "verbose": (0, 2),
    "hidden": (1, 2**24 - 1),
    "critic_hidden": (1, 2**24 - 1),
    "recurrent_layers": (1, 64),
}


@dataclass(frozen=True, kw_only=True)
class Config:
    """Settings that every algorithm has."""

    has_critic: ClassVar[bool] = False
    takes_recurrence: ClassVar[bool] = False
    takes_players: ClassVar[bool] = False

    total_steps: int = 100_000
    """The run's budget of env steps, over all envs. Schedules run over it."""
    num_envs: int = 1
    """How many copies of the env step side by side."""
    vectorization_mode: Literal["auto", "sync", "async", "envpool", "jit"] = "auto"
    """Where the envs run: sync in this process, async in worker processes, envpool in EnvPool.
    jit compiles them.
    auto takes a native env if there is one, and otherwise gives an id workers if that is faster."""
    env_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    """Keywords for the env's id or function: plain data, which a checkpoint keeps."""
    action_masks: bool = True
    """Honour the env's action masks, if it has any."""
    n_steps: int = 2048
    """Steps of each env in one rollout."""
    learning_rate: float = 3e-4
    """The optimiser's step size at the start."""
    learning_rate_schedule: Schedule = "constant"
    """How the learning rate falls over total_steps."""
    min_learning_rate: float | None = None
    """The floor that the learning rate falls to, and warms up from. None means zero."""
    warmup_steps: int = 0
    """Env steps at the start, over which the learning rate rises from its floor."""
    gamma: float = 0.99
    """The discount. The agent looks about 1 / (1 - gamma) steps ahead."""
    normalize_advantage: bool = True
    """Standardise each minibatch's advantages."""
    optimizer: Literal["adam", "rmsprop"] = "adam"
    """The optimiser. Adam has betas 0.9 and 0.999, and RMSprop has alpha 0.99."""
    optimizer_eps: float = 1e-5
    """Added to the optimiser's denominator."""
    network: Literal["auto", "mlp", "cnn"] = "auto"
    """cnn puts convolutions before the hidden layers. auto does so for uint8 images."""
    hidden: tuple[int, ...] = (64, 64)
    """Widths of the hidden layers."""
    activation: Literal["tanh", "relu", "elu", "silu", "gelu"] = "tanh"
    """The function that follows each hidden layer."""
    layer_norm: bool = False
    """Normalise each hidden layer's outputs before their activation."""
    log_std_init: float = 0.0
    """The log of the standard deviation that continuous actions start with.
    If their bounds are far from [-1, 1], the deviation's unit is half of their range."""
    normalize: bool = False
    """Normalise observations and rewards by running statistics."""
    normalize_observations: bool | None = None
    """Normalise observations, whatever normalize says. None follows normalize."""
    normalize_rewards: bool | None = None
    """Normalise rewards, whatever normalize says. None follows normalize."""
    seed: int | None = None
    """Fixes weights, envs, actions and shuffles. Without one, a fresh seed is drawn."""
    device: str = "auto"
    """Such as cpu, cuda, cuda:1 or mps. auto takes a GPU if the job is large enough to gain."""
    engine: Literal["auto", "fused", "torch"] = "auto"
    """What runs the network. auto takes fused wherever that computes the same as torch."""
    precision: Literal["float32", "tf32", "bf16"] = "float32"
    """The lowest precision that matrix products may use."""
    cuda_graphs: bool = True
    """On a GPU, capture the rollout and the update as CUDA graphs, which launch faster."""
    threads: int | None = None
    """The most CPU threads to use. None means every usable core, shared among local ranks."""
    distributed: bool = True
    """Under torchrun, the ranks train one agent together. Without this, each trains its own."""
    verbose: int = 0
    """1 prints the choices made and a progress line each second."""

    def __post_init__(self) -> None:
        if self.is_adaptive and not isinstance(self, PPOConfig):
            raise ValueError(
                "learning_rate_schedule='adaptive' follows the KL from minibatch to minibatch, "
                "which only PPO has"
            )
        for field in dataclasses.fields(self):
            value = _checked(field.name, getattr(self, field.name), field.type)
            object.__setattr__(self, field.name, value)
        for name in ("learning_rate", "ent_coef"):
            if (floor := getattr(self, f"min_{name}", None)) and floor > getattr(self, name):
                raise ValueError(
                    f"min_{name} is {floor:g}, which is above {name}, {getattr(self, name):g}"
                )

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        checks.known_names("setting", settings, [field.name for field in dataclasses.fields(cls)])
        return cls(**settings)

    def samples_per_step(self) -> int:
        """How many samples one gradient is taken over."""
        return self.n_steps * self.num_envs

    def passes(self) -> int:
        """How many times an update goes through the rollout."""
        return getattr(self, "n_epochs", getattr(self, "n_critic_updates", 1))

    def steps_per_update(self) -> int:
        return self.passes() * math.ceil(self.n_steps * self.num_envs / self.samples_per_step())

    @property
    def normalizes_observations(self) -> bool:
        own = self.normalize_observations
        return self.normalize if own is None else own

    @property
    def normalizes_rewards(self) -> bool:
        return self.normalize if self.normalize_rewards is None else self.normalize_rewards

    @property
    def is_adaptive(self) -> bool:
        schedule: object = self.learning_rate_schedule
        return isinstance(schedule, str) and schedule == "adaptive"

    def rate_bounds(self) -> tuple[float, float]:
        """The defaults of an adaptive rate widen to take in the rate that it starts from."""
        low, high = _ADAPTIVE_RATES if self.is_adaptive else (0.0, 1.0)
        floor, ceiling = self.min_learning_rate, getattr(self, "max_learning_rate", None)
        return (
            min(low, self.learning_rate) if floor is None else floor,
            max(high, self.learning_rate) if ceiling is None else ceiling,
        )

    def with_bounds(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """A new value that passes a floor or a ceiling takes it along, unless that is given too."""
        moved = {}
        for name in changes.keys() & {"learning_rate", "ent_coef"}:
            if not isinstance(changes[name], numbers.Real) or not (new := changes[name]) >= 0:
                continue  # its own check will say so
            if (floor := getattr(self, f"min_{name}", None)) and new < floor:
                moved[f"min_{name}"] = new * (floor / getattr(self, name))
            if (ceiling := getattr(self, f"max_{name}", None)) is not None and new > ceiling:
                moved[f"max_{name}"] = new
        return moved | dict(changes)

    def ends_at_zero(self) -> bool:
        """Whether a schedule leaves nothing to be learnt past total_steps."""
        falls = self.learning_rate_schedule in ("linear", "cosine") and not self.min_learning_rate
        return falls or getattr(self, "clip_range_schedule", "constant") != "constant"

    def warmth(self, steps: int) -> float:
        """The share of the rate that a rollout gets, if it begins `steps` into the warm-up."""
        return min((steps + self.n_steps * self.num_envs) / (self.warmup_steps or 1), 1)

    def scheduled(self, name: str, steps: int, first: int = 0) -> float:
        """Setting `name` after `steps` env steps, if its schedule began at step `first`."""
        schedule, start = getattr(self, f"{name}_schedule"), float(getattr(self, name))
        if schedule in ("constant", "adaptive"):
            return start
        floor = getattr(self, f"min_{name}", None) or 0.0
        done = (steps - first) / (self.total_steps - first) if steps < self.total_steps else 1
        if schedule == "cosine":
            return floor + (start - floor) * (1 + math.cos(math.pi * done)) / 2
        return floor + (start - floor) * (1 - done)


@dataclass(frozen=True, kw_only=True)
class GradientConfig(Config):
    """Settings of the algorithms whose actor is moved by the optimiser."""

    ent_coef: float = 0.0
    """Weight of the entropy bonus, which keeps the policy exploring."""
    ent_coef_schedule: Schedule = "constant"
    """How ent_coef falls over total_steps."""
    min_ent_coef: float = 0.0
    """The floor that ent_coef falls to."""
    max_grad_norm: float | None = 0.5
    """Longer gradients are scaled down to this norm. None leaves them as they are."""
    compile: bool = False
    """Run the loss and the network under torch.compile. The first rollout then takes far longer."""


@dataclass(frozen=True, kw_only=True)
class CriticConfig(Config):
    """Settings of the algorithms that have a critic."""

    has_critic: ClassVar[bool] = True

    gae_lambda: float = 0.95
    """For advantages: 0 trusts the critic after one step, and 1 uses the rewards alone."""
    shared: bool = False
    """Actor and critic share their hidden layers."""
    critic_hidden: tuple[int, ...] | None = None
    """Widths of the critic's hidden layers, if they are not the actor's."""
    critic_only: tuple[str, ...] = ()
    """Keys of a Dict observation that the actor never sees."""


@dataclass(frozen=True, kw_only=True)
class ActorCriticConfig(CriticConfig, GradientConfig):
    """Settings of the algorithms that train actor and critic on one loss."""

    vf_coef: float = 0.5
    """Weight of the critic's squared error."""


@dataclass(frozen=True, kw_only=True)
class RecurrentConfig(ActorCriticConfig):
    """Settings of the algorithms that can train a policy with a memory."""

    takes_recurrence: ClassVar[bool] = True
    takes_players: ClassVar[bool] = True

    recurrent: Literal["lstm", "gru", "mingru"] | None = None
    """Gives the policy a memory: a recurrent layer of this kind, before the hidden layers."""
    recurrent_size: int = 64
    """The width of the recurrent layer."""
    recurrent_layers: int = 1
    """How many recurrent layers follow one another."""
    sequence_length: int = 32
    """The most steps that a recurrent policy's gradient flows back through."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.recurrent is None and self.recurrent_layers > 1:
            raise ValueError("recurrent_layers has no effect without recurrent=, such as 'gru'")


@dataclass(frozen=True, kw_only=True)
class EpisodicConfig(GradientConfig):
    """Settings of the algorithms that learn from whole episodes."""

    n_steps: int = 1024
    """Each env takes this many steps in a rollout, then finishes the episode that it is in."""
    longest_episode: int = 100_000
    """An episode that runs this far past n_steps is taken to be endless, which is an error."""
    learning_rate: float = 3e-3
    # Clipping and standardising both bias the gradient.
    max_grad_norm: float | None = None
    normalize_advantage: bool = False


@dataclass(frozen=True, kw_only=True)
class REINFORCEConfig(EpisodicConfig):
    """The Monte Carlo policy gradient: one step per batch of whole episodes, and no critic."""

    weight: Literal["total_return", "reward_to_go"] = "reward_to_go"
    """What each log-probability is multiplied by."""


@dataclass(frozen=True, kw_only=True)
class VPGConfig(EpisodicConfig, ActorCriticConfig):
    """The vanilla policy gradient: whole episodes, and a critic as the baseline."""

    weight: Literal["total_return", "reward_to_go", "baseline", "td_error", "n_step", "gae"] = (
        "baseline"
    )
    """What each log-probability is multiplied by; baseline is reward-to-go less the value."""
    gae_lambda: float = 0.95
    """For weight gae: 0 trusts the critic after one step; 1 uses the rewards alone."""
    td_steps: int = 5
    """For weight n_step: how many rewards come before the critic's value."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, weight in (("gae_lambda", "gae"), ("td_steps", "n_step")):
            if self.weight != weight and getattr(self, name) != getattr(VPGConfig, name):
                raise ValueError(f"{name} has no effect without weight={weight!r}")


@dataclass(frozen=True, kw_only=True)
class A2CConfig(RecurrentConfig):
    """Advantage actor-critic: one gradient step per rollout."""

    n_steps: int = 5
    learning_rate: float = 7e-4
    gae_lambda: float = 1.0
    normalize_advantage: bool = False
    optimizer: Literal["adam", "rmsprop"] = "rmsprop"


@dataclass(frozen=True, kw_only=True)
class A3CConfig(A2CConfig):
    """Asynchronous advantage actor-critic: workers that step shared weights without a lock."""

    num_workers: int = 4
    """Threads that each collect and learn, with num_envs envs of their own."""
    device: str = "cpu"
    """Always the CPU, since the workers share its memory."""
    threads: int | None = None
    """CPU threads for evaluating and predicting. A worker always uses one."""
    cuda_graphs: ClassVar[bool] = False  # type: ignore[misc]
    compile: ClassVar[bool] = False  # type: ignore[misc]
    takes_recurrence: ClassVar[bool] = False
    takes_players: ClassVar[bool] = False
    recurrent: ClassVar[None] = None  # type: ignore[misc]
    recurrent_size: ClassVar[int] = 0  # type: ignore[misc]
    recurrent_layers: ClassVar[int] = 1  # type: ignore[misc]
    sequence_length: ClassVar[int] = 1  # type: ignore[misc]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.device not in ("auto", "cpu"):
            raise ValueError(f"A3C runs on the CPU, not on {self.device!r}; A2C suits a GPU")
        object.__setattr__(self, "device", "cpu")


@dataclass(frozen=True, kw_only=True)
class NPGConfig(CriticConfig):
    """The natural policy gradient: one step of a set KL per rollout, then the critic's fit."""

    learning_rate: float = 1e-3
    """The critic's step size at the start. The actor's comes from target_kl."""
    normalize_advantage: bool = True
    """Standardise each rollout's advantages."""
    target_kl: float = 0.01
    """The mean KL divergence that one step of the actor aims at."""
    cg_max_steps: int = 15
    """Conjugate gradient iterations, each one Fisher-vector product."""
    cg_damping: float = 0.1
    """Added to the Fisher matrix's diagonal, which steadies the step."""
    n_critic_updates: int = 10
    """The critic's passes over each rollout."""
    batch_size: int = 128
    """Samples in one of the critic's minibatches."""

    def samples_per_step(self) -> int:
        return min(self.batch_size, super().samples_per_step())


@dataclass(frozen=True, kw_only=True)
class TRPOConfig(NPGConfig):
    """Trust region policy optimisation: the natural step, shortened until it is safe."""

    target_kl: float = 0.01
    """The mean KL divergence that no step of the actor passes."""
    line_search_shrinking_factor: float = 0.8
    """A step that is refused is multiplied by this, and tried again."""
    line_search_max_iter: int = 10
    """How many steps are tried before the actor is left as it was."""


@dataclass(frozen=True, kw_only=True)
class PPOConfig(RecurrentConfig):
    """Proximal policy optimisation: several epochs of clipped minibatch steps per rollout."""

    learning_rate_schedule: RateSchedule = "constant"  # type: ignore[assignment]
    """How the learning rate falls over total_steps. adaptive keeps the KL near target_kl."""
    min_learning_rate: float | None = None
    """The floor that the rate falls to, and warms up from. None means 0, or 1e-5 if adaptive."""
    max_learning_rate: float | None = None
    """The most that an adaptive learning rate rises to. None means 1e-2."""
    batch_size: int = 64
    """Samples in a minibatch."""
    n_epochs: int = 10
    """Passes over each rollout."""
    clip_range: float = 0.2
    """How far from 1 an action's probability ratio may go and still lower the loss."""
    clip_range_schedule: Schedule = "constant"
    """How the clip range falls to zero over total_steps."""
    clip_range_vf: float | None = None
    """How far a value may move in one update and still lower the loss. None sets no limit."""
    target_kl: float | None = None
    """An update stops once a minibatch's approximate KL passes 1.5 times this.
    An adaptive learning rate aims at it instead, and stops nothing."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_adaptive and self.target_kl is None:
            raise ValueError("learning_rate_schedule='adaptive' needs a target_kl, such as 0.01")
        if (ceiling := self.rate_bounds()[1]) < self.learning_rate:
            raise ValueError(
                f"max_learning_rate is {ceiling:g}, which is below learning_rate, "
                f"{self.learning_rate:g}"
            )

    def samples_per_step(self) -> int:
        return min(self.batch_size, super().samples_per_step())


CONFIGS: dict[str, type[Config]] = {
    "reinforce": REINFORCEConfig,
    "vpg": VPGConfig,
    "a2c": A2CConfig,
    "a3c": A3CConfig,
    "npg": NPGConfig,
    "trpo": TRPOConfig,
    "ppo": PPOConfig,
}


def _checked(name: str, value: Any, kind: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _checked(name, value, arguments[0])
    if origin is Literal:
        return checks.choice(name, value, arguments)
    if origin is tuple:
        if not isinstance(value, tuple | list):
            example = ("state",) if arguments[0] is str else (64, 64)
            raise TypeError(f"{name} must be a tuple such as {example}, not {value!r}")
        return tuple(_checked(name, each, arguments[0]) for each in value)
    if origin is dict:
        try:
            json.dumps({**value}, allow_nan=False)
            return copy.deepcopy(dict(value))
        except (TypeError, ValueError) as error:
            advice = "bind anything else in a function that makes the env"
            raise TypeError(f"{name} must be a dict of plain data ({error}): {advice}") from None
    if kind is bool:
        return checks.flag(name, value)
    if kind is int:
        if name == "verbose" and isinstance(value, bool):  # as in verbose=rank == 0
            return int(value)
        return checks.integer(name, value, *_RANGES.get(name, ()))
    if kind is float:
        if callable(value) and name in ("learning_rate", "clip_range"):
            raise TypeError(
                f"{name} must be a number; for a schedule, add {name}_schedule='linear'"
            )
        return checks.number(name, value, *_RANGES.get(name, ()))
    return str(value)
