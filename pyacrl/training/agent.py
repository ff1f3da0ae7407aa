"""What every trainer shares: setting up, the training loop, and using the policy."""

import dataclasses
import logging
import math
import secrets
import threading
from collections.abc import Iterator
from typing import Any, ClassVar, Generic, Self, TypeVar, cast

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import Tensor, nn

from pyacrl import checks
from pyacrl.arrays import Array
from pyacrl.checkpoint.saving import snapshot
from pyacrl.config import CONFIGS, Config
from pyacrl.envs import NativeVectorEnv, native_envs
from pyacrl.envs.opening import EnvLike, open_envs
from pyacrl.files import PathLike, write_atomically
from pyacrl.networks.distributions import Distribution
from pyacrl.networks.mlp import MlpPolicy
from pyacrl.networks.protocol import run_policy
from pyacrl.presets import preset
from pyacrl.rollout.buffer import Batch, RolloutBuffer
from pyacrl.training import inference, placement
from pyacrl.training.engine import Engine
from pyacrl.training.evaluation import Evaluation, run_episodes
from pyacrl.training.fusion import FusedUpdate
from pyacrl.training.loop import Callback, Loop, Progress
from pyacrl.training.metrics import Metrics
from pyacrl.training.optimizer import Loss, Optimizer

logger = logging.getLogger("pyacrl")
ConfigType = TypeVar("ConfigType", bound=Config)

_NETWORK_SETTINGS = ("hidden", "activation", "shared", "log_std_init")


class Agent(Generic[ConfigType]):
    """An algorithm is a subclass with a `loss`, an `update` and that update's fused settings."""

    name: ClassVar[str]
    engine_class: ClassVar[type[Engine]] = Engine  # how experience is gathered
    is_capturable: ClassVar[bool] = True  # the update never asks the host what to do next
    descends_actor: ClassVar[bool] = True  # or else the optimiser moves the critic alone

    def __init__(self, env: EnvLike, *, policy: nn.Module | None = None, **settings: Any) -> None:
        config = self._resolve(env, policy, settings)
        self._config = config
        self._env = env
        # Unrelated streams, so that seed 1's env 0 is not seed 0's env 1.
        weights_seed, noise_seed, env_seed, self._evaluation_seed, predict_seed = (
            int(word) >> 2 for word in np.random.SeedSequence(config.seed).generate_state(5)
        )
        self._predict_random = np.random.default_rng(predict_seed)

        self.envs = open_envs(env, config.num_envs, config.threads)
        spaces = self.envs.single_observation_space, self.envs.single_action_space
        is_default = policy is None
        if policy is None:
            shape = {
                name: getattr(config, name) for name in _NETWORK_SETTINGS if hasattr(config, name)
            }
            generator = torch.Generator().manual_seed(weights_seed)
            policy = MlpPolicy(*spaces, **shape, generator=generator, critic=config.has_critic)
        # A checkpoint can rebuild the network for as long as it still prints like this.
        self._default_layers = repr(policy) if is_default else None
        self.device = self._choose_device(policy)
        self._policy = policy.to(self.device)
        storage = placement.storage_device(self.device)
        if isinstance(env, str) and isinstance(self.envs, NativeVectorEnv) and storage != "cpu":
            self.envs = self.envs.sibling(config.num_envs, device=storage)
        self.buffer = RolloutBuffer(
            config.n_steps,
            config.num_envs,
            *spaces,
            gamma=config.gamma,
            gae_lambda=getattr(config, "gae_lambda", 1.0),
            normalize_observations=config.normalize,
            normalize_rewards=config.normalize,
            seed=noise_seed,
            device=storage,
            threads=config.threads,
        )
        self._progress = Progress()
        self._learning = threading.Lock()
        self._engine = self.engine_class(self, env_seed)

    def _resolve(
        self, env: EnvLike, policy: nn.Module | None, settings: dict[str, Any]
    ) -> ConfigType:
        config: Any = CONFIGS[self.name].from_settings(settings)
        if policy is not None:
            if not isinstance(policy, nn.Module):
                raise TypeError(f"policy must be a torch.nn.Module, not {policy!r}")
            if ignored := [name for name in _NETWORK_SETTINGS if name in settings]:
                raise ValueError(f"{ignored[0]} shapes the default network, so not with policy=")
        if isinstance(env, VectorEnv):
            if settings.get("num_envs", env.num_envs) != env.num_envs:
                raise ValueError(f"num_envs is {config.num_envs}, but the env has {env.num_envs}")
            config = dataclasses.replace(config, num_envs=env.num_envs)
        if config.seed is None:
            config = dataclasses.replace(config, seed=secrets.randbits(63))
        return config  # type: ignore[no-any-return]

    def _choose_device(self, policy: nn.Module) -> torch.device:
        homes = [str(parameter.device) for parameter in policy.parameters()]
        if isinstance(self.envs.unwrapped, NativeVectorEnv):
            homes.append(self.envs.unwrapped.place.name)
        pinned = next((home for home in homes if home != "cpu"), None)
        weights = sum(parameter.numel() for parameter in policy.parameters())
        device, self.device_reason = placement.choose_device(self.config, weights, pinned)
        self.say(f"device {device}: {self.device_reason}")
        return device

    @classmethod
    def from_preset(cls, env_id: str, **settings: Any) -> Self:
        """The tuned settings and step budget for an env. Keywords override them."""
        tuned = preset(cls.name, env_id)
        if settings.get("policy") is not None:
            tuned = {name: value for name, value in tuned.items() if name not in _NETWORK_SETTINGS}
        return cls(env_id, **(tuned | settings))

    @classmethod
    def load(
        cls,
        path: PathLike,
        env: EnvLike | None = None,
        *,
        policy: nn.Module | None = None,
        **changes: Any,
    ) -> Self:
        """`pyacrl.load`, into this class."""
        from pyacrl.checkpoint.loading import Checkpoint  # which builds on this module

        return cast(Self, Checkpoint(path).restore(cls, env, policy, changes))

    @property
    def config(self) -> ConfigType:
        return self._config

    @property
    def policy(self) -> nn.Module:
        """The one home of the weights. Both engines work on its parameters in place."""
        return self._policy

    @property
    def optimizer(self) -> Optimizer:
        return self._engine.optimizer

    @property
    def engine(self) -> str:
        """Which engine runs the update: "fused" or "torch"."""
        return "fused" if self.engine_reason is None else "torch"

    @property
    def engine_reason(self) -> str | None:
        """Why the update does not run on the fused engine, if it does not."""
        self._engine.refresh()
        return self._engine.unfused_because

    @property
    def num_timesteps(self) -> int:
        return self._progress.steps

    @property
    def metrics(self) -> Metrics | None:
        """The latest iteration's."""
        return self._progress.metrics

    def say(self, message: str, level: int = logging.INFO) -> None:
        logger.log(level, message)
        if self.config.verbose and level < logging.WARNING:
            print(message, flush=True)

    # What an algorithm defines.

    def loss(self, batch: Batch) -> Loss:
        raise NotImplementedError

    def before_descent(self) -> dict[str, float]:
        """Runs between a rollout and its update, on either engine. Returns any of `Metrics`."""
        return {}

    def update(self) -> None:
        """Learns from the rollout in the buffer."""
        raise NotImplementedError

    def fused_update(self) -> FusedUpdate:
        """The same update, as the fused engine is told it."""
        raise NotImplementedError

    def scheduled_clip_range(self) -> float:
        return math.inf

    # What an algorithm builds on.

    def forward(self, observations: Tensor) -> tuple[Distribution, Tensor]:
        """The policy's action distribution and the critic's values for a batch's observations."""
        config, actions = self.config, self.buffer.action_layout
        outputs = run_policy(
            self.policy, observations, actions, config.precision, config.has_critic
        )
        return outputs.distribution(), outputs.values

    def minibatches(self, batch_size: int | None = None) -> Iterator[Batch]:
        return (batch.to(self.device) for batch in self.buffer.minibatches(batch_size, encode=True))

    # What users call.

    def learn(self, steps: int | None = None, callback: Callback | None = None) -> Self:
        """Trains for `steps` more env steps, rounded up to whole rollouts, or up to `total_steps`.

        `callback` gets each iteration's metrics, and stops the run by returning False.
        """
        loop = Loop(self.config, self._progress, steps, callback, self._engine.refresh)
        if not self._learning.acquire(blocking=False):
            raise RuntimeError("this agent is already learning")
        try:
            with placement.torch_settings(self.config, self.device):
                self._engine.refresh()
                self._engine.run(loop)
        finally:
            self._learning.release()
        return self

    def predict(self, observation: Array, deterministic: bool = True) -> Array:
        """The action for one observation or a batch, ready for the env. Tensors give a tensor."""
        random = None if deterministic else self._predict_random
        space = self.envs.single_action_space
        return inference.predict(
            self._engine.ready_actor(), self.buffer, space, observation, random
        )

    def value(self, observation: Array) -> Array:
        """The critic's estimate for one observation or a batch, in units of the env's reward."""
        if not self.config.has_critic:
            raise TypeError(f"{self.name.upper()} has no critic; VPG is the same with one")
        return inference.value(self._engine.ready_actor(), self.buffer, observation)

    def evaluate(
        self,
        episodes: int = 100,
        env: EnvLike | None = None,
        *,
        deterministic: bool = True,
        seed: int | None = None,
        max_steps: int = 1_000_000,
    ) -> Evaluation:
        """Plays whole episodes on fresh copies of the training env, or on `env`. Learns nothing."""
        episodes = checks.integer("episodes", episodes)
        seed = self._evaluation_seed if seed is None else checks.integer("seed", seed, 0, 2**64)
        max_steps = checks.integer("max_steps", max_steps)
        given = self._env if env is None else env
        if env is None and type(self.envs) is NativeVectorEnv:
            envs: Any = self.envs.sibling(min(episodes, 4096))
        else:
            is_native = isinstance(given, str) and given in native_envs()
            envs = open_envs(given, min(episodes, 4096) if is_native else 1, self.config.threads)
        try:
            inference.require_same_spaces(envs, self.envs)
            if envs is self.envs:  # a foreign vector env cannot be copied
                self._engine.cursor.is_in_step = False
            actor, space = self._engine.ready_actor(), envs.single_action_space
            random = None if deterministic else np.random.default_rng(seed)

            def choose(observations: Array) -> Array:
                return inference.predict(actor, self.buffer, space, observations, random)

            return run_episodes(envs, choose, episodes, seed, max_steps)
        finally:
            if envs is not given:
                envs.close()

    def save(self, path: PathLike) -> None:
        """Writes one file from which `pyacrl.load` goes on. A failure leaves any old file whole."""
        write_atomically(path, snapshot(self))

    def close(self) -> None:
        """Closes the envs, if the agent made them."""
        self._engine.close()
        if self.envs is not self._env:
            self.envs.close()
