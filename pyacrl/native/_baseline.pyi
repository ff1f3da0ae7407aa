# The interface of every compiled module. It is internal: pyacrl's Python layer is the public one.
from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn, NotRequired, TypeAlias, TypedDict

_Array: TypeAlias = Any  # a contiguous NumPy array or torch tensor, on the module's device

class _Parameter(TypedDict):  # a network that only acts needs `value` alone
    value: _Array
    gradient: _Array | None
    first_moment: _Array | None
    second_moment: _Array | None

class _Layer(TypedDict):
    weight: _Parameter
    bias: _Parameter
    gain: NotRequired[_Parameter]  # of a layer norm after it
    shift: NotRequired[_Parameter]

class _Memory(TypedDict):
    cell: Literal["lstm", "gru", "mingru"]
    input: _Layer
    recurrent: _Layer | None

class _Tower(TypedDict):
    columns: NotRequired[Sequence[int]]
    memories: NotRequired[Sequence[_Memory]]
    hidden: Sequence[_Layer]
    policy: _Layer | None
    value: _Layer | None
    log_std: _Parameter | None

FAULTS: tuple[str, ...]
FAULT_CAUSES: int
REPORT: tuple[str, ...]

def supported_instruction_sets() -> list[str]: ...
def check_device(ordinal: int) -> str | None: ...
def limit_threads(most: int) -> None: ...
def gae32(
    steps: int,
    envs: int,
    gamma: float,
    gae_lambda: float,
    threads: int,
    rewards: _Array,
    values: _Array,
    last_values: _Array,
    terminated: _Array,
    truncated: _Array | None,
    final_values: _Array | None,
    advantages: _Array,
    returns: _Array,
    horizon: int,
    from_the_start: bool,
    /,
) -> None: ...

gae64 = gae32

def gae_if_ready(
    rewards: object,
    values: object,
    last_values: object,
    terminated: object,
    truncated: object,
    final_values: object,
    gamma: object,
    gae_lambda: object,
    limit: int,
    /,
) -> tuple[_Array, _Array] | None: ...
def rescale_observations(moments: _Array, scale: _Array, /) -> None: ...
def rescale_rewards(moments: _Array, scale: _Array, /) -> None: ...
def plan_step(
    storage: Storage,
    optimizer: OptimizerSettings,
    kl_limit: float,
    measured: _Array,
    plan: _Array,
    /,
) -> None: ...

class EnvType:
    @staticmethod
    def built_in_ids() -> list[str]: ...
    @staticmethod
    def from_id(env_id: str, /) -> EnvType: ...
    @staticmethod
    def from_library(path: str, /) -> EnvType: ...
    @staticmethod
    def from_table(
        states: int,
        actions: int,
        outcomes: int,
        feature_size: int,
        start_thresholds: _Array,
        thresholds: _Array,
        probabilities: _Array,
        rewards: _Array,
        next_states: _Array,
        terminated: _Array,
        features: _Array | None,
        /,
    ) -> EnvType: ...
    def describe(self) -> dict[str, Any]: ...

class Stepper:
    def step(
        self,
        autoreset: int,
        sampled: bool,
        actions: _Array,
        observations: _Array,
        final_observations: _Array | None,
        rewards: _Array,
        terminated: _Array,
        truncated: _Array,
        final_variables: _Array | None = None,
    ) -> bool: ...

class Envs(Stepper):
    def __init__(
        self,
        kind: EnvType,
        *,
        keywords: Sequence[float],
        count: int,
        time_limit: int,
        threads: int,
        variables: _Array,
        streams: _Array,
        elapsed: _Array,
        ended: _Array,
        fault: _Array,
        tally: _Array,
    ) -> None: ...
    def seed(self, seeds: _Array, mask: _Array | None, /) -> None: ...
    def reset(
        self, options: Sequence[float], mask: _Array | None, observations: _Array, /
    ) -> None: ...

class ProgramEnvs(Stepper):
    def __init__(
        self,
        *,
        reset: int,
        step: int,
        constants: int,
        count: int,
        time_limit: int,
        threads: int,
        observation_size: int,
        observation_dtype: str,
        action_choices: int,
        action_size: int,
        float_actions: bool,
        rounds_actions: bool,
        info_size: int,
        arrays: dict[str, _Array],
        raise_error: Callable[[int, int], NoReturn],
    ) -> None: ...
    def reset(self, mask: _Array | None, observations: _Array, /) -> None: ...

class Encoding:
    def __init__(
        self,
        *,
        dtype: str,
        size: int,
        classes: int,
        start: int,
        moments: _Array | None = None,
        scale: _Array | None = None,
        threads: int,
        like: _Array,
    ) -> None: ...
    def encode(self, observations: _Array, features: _Array, /) -> None: ...

class Network:
    def __init__(
        self,
        encoding: Encoding,
        *,
        towers: Sequence[_Tower],
        activation: Literal["tanh", "relu", "elu", "silu", "gelu"],
        tf32: bool,
        threads: int,
        action_scale: _Array | None = None,
        action_offset: _Array | None = None,
    ) -> None: ...
    def refresh(self) -> None: ...
    def forward(
        self,
        observations: _Array,
        outputs: _Array | None,
        values: _Array | None,
        needed: _Array | None,
        state: _Array | None = None,
        starts: _Array | None = None,
        next_state: _Array | None = None,
    ) -> None: ...

class Storage:
    def __init__(
        self,
        encoding: Encoding,
        *,
        steps: int,
        envs: int,
        action_choices: int,
        action_size: int,
        threads: int,
        arrays: dict[str, _Array],
        sequence_length: int = 1,
        mixed_in: int = 0,  # continuous components after the discrete ones
    ) -> None: ...
    def begin(self) -> None: ...
    def write(self, step: int, /, *fields: _Array | None) -> None: ...
    def audit(self, step: int, observations_only: bool, /) -> None: ...
    def invalidate_nonfinite(self, observations: _Array, values: _Array, /) -> None: ...
    def sample(self, step: int, outputs: _Array, log_stds: _Array | None, /) -> None: ...
    def act(self, network: Network, step: int, /) -> None: ...
    def collect(
        self, network: Network, envs: Stepper, observations: _Array, final_observations: _Array, /
    ) -> None: ...
    def count_episodes(self, gamma: float, return_moments: _Array | None, /) -> None: ...
    def compute_advantages(
        self, gamma: float, gae_lambda: float, reward_scale: _Array | None, /
    ) -> None: ...
    def add_observations(self, moments: _Array, /) -> None: ...
    def shuffle(self, epoch: int, order: _Array, /) -> None: ...
    def gather(
        self,
        rows: _Array | None,
        epoch: int,
        begin: int,
        size: int,
        encoded: bool,
        observations: _Array,
        actions: _Array,
        log_probs: _Array,
        values: _Array,
        advantages: _Array,
        returns: _Array,
        action_masks: _Array | None,
        /,
    ) -> None: ...

class OptimizerSettings:
    def __init__(
        self,
        *,
        adam: bool,
        beta1: float,
        beta2: float,
        eps: float,
        max_grad_norm: float,
        steps: _Array,
        schedule: _Array,
        steering: _Array | None = None,
        weight_decay: float = 0.0,
        decoupled: bool = False,
    ) -> None: ...

class UpdateSettings:
    def __init__(
        self,
        *,
        epochs: int,
        batch_size: int,
        kl_limit: float,
        use_ratio: bool,
        normalize_advantage: bool,
        clip_range_vf: float,
        ent_coef: float,
        vf_coef: float,
    ) -> None: ...

class Learner:
    def __init__(self, network: Network, storage: Storage) -> None: ...
    def update(
        self, optimizer: OptimizerSettings, settings: UpdateSettings, rows: _Array | None, /
    ) -> None: ...
    def begin_epoch(
        self,
        optimizer: OptimizerSettings,
        settings: UpdateSettings,
        rows: _Array | None,
        epoch: int,
        sums: _Array,
        /,
    ) -> int: ...
    def differentiate(
        self,
        optimizer: OptimizerSettings,
        settings: UpdateSettings,
        minibatch: int,
        sums: _Array,
        terms: _Array,
        /,
    ) -> None: ...
    def descend(
        self,
        optimizer: OptimizerSettings,
        settings: UpdateSettings,
        minibatch: int,
        sums: _Array,
        terms: _Array,
        /,
    ) -> bool: ...
    def iterate(
        self,
        envs: Stepper,
        observations: _Array,
        final_observations: _Array,
        gamma: float,
        gae_lambda: float,
        optimizer: OptimizerSettings,
        settings: UpdateSettings,
        /,
    ) -> None: ...
