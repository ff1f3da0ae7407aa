# The interface of every compiled module. It is internal: pyacrl's Python layer is the public one.
from collections.abc import Sequence
from typing import Any, TypeAlias

_Array: TypeAlias = Any  # a contiguous NumPy array or torch tensor, on the module's device
# adam, beta1, beta2, eps, max_grad_norm, steps, schedule
_Optimizer: TypeAlias = tuple[bool, float, float, float, float, _Array, _Array]

FAULTS: tuple[str, ...]
FAULT_CAUSES: int
REPORT: tuple[str, ...]

def supported_instruction_sets() -> list[str]: ...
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
def plan_step(
    storage: Storage, optimizer: _Optimizer, kl_limit: float, measured: _Array, plan: _Array, /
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

class Envs:
    def __init__(
        self,
        kind: EnvType,
        keywords: Sequence[float],
        count: int,
        time_limit: int,
        threads: int,
        variables: _Array,
        streams: _Array,
        elapsed: _Array,
        ended: _Array,
        fault: _Array,
        /,
    ) -> None: ...
    def seed(self, seeds: _Array, mask: _Array | None, /) -> None: ...
    def reset(
        self, options: Sequence[float], mask: _Array | None, observations: _Array, /
    ) -> None: ...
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

class Storage:
    def __init__(
        self,
        steps: int,
        envs: int,
        classes: int,
        start: int,
        action_choices: int,
        action_size: int,
        threads: int,
        arrays: dict[str, _Array],
        /,
    ) -> None: ...
    def begin(self) -> None: ...
    def write(self, step: int, /, *fields: _Array | None) -> None: ...
    def audit(self, step: int, observations_only: bool, /) -> None: ...
    def spoil_unsound(self, observations: _Array, values: _Array, /) -> None: ...
    def sample(self, step: int, outputs: _Array, log_stds: _Array | None, /) -> None: ...
    def encode(self, observations: _Array, features: _Array, /) -> None: ...
    def finish(self, gamma: float, gae_lambda: float, /) -> None: ...
    def absorb_observations(self) -> None: ...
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

class Mlp:
    def __init__(
        self, storage: Storage, towers: Sequence[tuple[Any, ...]], relu: bool, tf32: bool, /
    ) -> None: ...
    def refresh(self) -> None: ...
    def forward(
        self,
        observations: _Array,
        outputs: _Array | None,
        values: _Array | None,
        needed: _Array | None,
        /,
    ) -> None: ...
    def act(self, step: int, /) -> None: ...
    def collect(self, envs: Envs, observations: _Array, final_observations: _Array, /) -> None: ...
    def update(self, optimizer: _Optimizer, rows: _Array | None, /, *settings: Any) -> None: ...
    def iterate(
        self,
        envs: Envs,
        observations: _Array,
        final_observations: _Array,
        gamma: float,
        gae_lambda: float,
        optimizer: _Optimizer,
        settings: tuple[Any, ...],
        /,
    ) -> None: ...
