"""What every trainer shares: setting up, the training loop, and using the policy."""

import dataclasses
import logging
import math
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import Tensor, nn

from pyacrl import checks, native
from pyacrl.arrays import Array
from pyacrl.config import CONFIGS, Config
from pyacrl.envs import NativeVectorEnv, native_envs
from pyacrl.envs.opening import EnvLike, env_name, open_envs
from pyacrl.networks.distributions import Distribution
from pyacrl.networks.mlp import MlpPolicy
from pyacrl.networks.protocol import run_policy
from pyacrl.presets import preset
from pyacrl.rollout.buffer import Batch, RolloutBuffer
from pyacrl.rollout.sources import source_for
from pyacrl.training import inference, placement
from pyacrl.training.engine import Engine
from pyacrl.training.evaluation import Evaluation, run_episodes
from pyacrl.training.fusion import FusedUpdate
from pyacrl.training.metrics import Metrics, MetricsTracker
from pyacrl.training.optimizer import Loss, Optimizer

logger = logging.getLogger("pyacrl")
ConfigType = TypeVar("ConfigType", bound=Config)
Callback = Callable[[Metrics], bool | None]

_NETWORK_SETTINGS = ("hidden", "activation", "shared", "log_std_init")


class Agent(Generic[ConfigType]):
    """An algorithm is a subclass with a `loss`, an `update` and that update's fused settings."""

    name: ClassVar[str]
    is_capturable: ClassVar[bool] = True  # the update never asks the host what to do next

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
        if policy is None:
            shape = (getattr(config, name) for name in _NETWORK_SETTINGS)
            policy = MlpPolicy(
                *spaces, *shape, generator=torch.Generator().manual_seed(weights_seed)
            )  # type: ignore[misc]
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
            gae_lambda=config.gae_lambda,
            normalize_observations=config.normalize,
            normalize_rewards=config.normalize,
            seed=noise_seed,
            device=storage,
            threads=config.threads,
        )
        self._source = source_for(self.envs, self.buffer)
        self._progress = _Progress(env_seed)
        self._learning = threading.Lock()
        self._engine = Engine(self, self._source)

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
        outputs = run_policy(
            self.policy, observations, self.buffer.action_layout, self.config.precision
        )
        return outputs.distribution(), outputs.values

    def minibatches(self, batch_size: int | None = None) -> Iterator[Batch]:
        return (batch.to(self.device) for batch in self.buffer.minibatches(batch_size, encode=True))

    # What users call.

    def learn(self, steps: int | None = None, callback: Callback | None = None) -> Self:
        """Trains for `steps` more env steps, rounded up to whole rollouts, or up to `total_steps`.

        `callback` gets each iteration's metrics, and stops the run by returning False.
        """
        config, progress = self.config, self._progress
        goal = self._goal(steps)
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be a function of the metrics, not {callback!r}")
        if not self._learning.acquire(blocking=False):
            raise RuntimeError("this agent is already learning")
        try:
            with placement.torch_settings(config, self.device):
                self._engine.refresh()
                start = last_shown = time.perf_counter()
                first_step = progress.steps
                while progress.steps < goal:
                    report, learning_rate = self._iterate()
                    now = time.perf_counter()
                    speed = (progress.steps - first_step) / (now - start)
                    progress.metrics = progress.tracker.read(
                        report, progress.steps, learning_rate, speed
                    )
                    if config.verbose and (now - last_shown > 1 or progress.steps >= goal):
                        print(progress.metrics, flush=True)
                        last_shown = now
                    if callback is not None:
                        verdict = callback(progress.metrics)
                        if verdict is not None and not verdict:
                            break
                        self._engine.refresh()
        finally:
            self._learning.release()
        return self

    def _goal(self, steps: float | None) -> int:
        config = self.config
        if steps is None:
            return config.total_steps
        if isinstance(steps, float) and steps.is_integer():  # 1e6
            steps = int(steps)
        goal = self.num_timesteps + checks.integer("steps", steps, 0, 2**63)
        rollout = config.n_steps * config.num_envs
        if config.is_scheduled() and goal > math.ceil(config.total_steps / rollout) * rollout:
            raise ValueError(
                f"the schedule reaches zero at total_steps={config.total_steps:,}, so training up "
                f"to step {goal:,} would learn nothing past it: raise total_steps"
            )
        return goal

    def _iterate(self) -> tuple[dict[str, float], float]:
        buffer, progress = self.buffer, self._progress
        if self.envs.closed:
            raise RuntimeError("the agent's envs are closed")
        if not progress.envs_are_in_step:
            self._source.reset(progress.env_seed)
            buffer.arrays["carries"][...] = 0
            progress.env_seed = None
        progress.envs_are_in_step = False  # stays so if anything below fails
        learning_rate = self.config.scheduled("learning_rate", progress.steps)
        try:
            self._engine.iterate(learning_rate, self.scheduled_clip_range())
            report = dict(zip(native.cpu().REPORT, buffer.arrays["report"].tolist(), strict=True))
            if report["fault"] != math.inf:
                buffer.check()
        except Exception as error:
            error.add_note(f"while training on {env_name(self.envs)}")
            raise
        progress.envs_are_in_step = True
        progress.steps += buffer.n_steps * buffer.num_envs
        return report, learning_rate

    def predict(self, observation: Array, deterministic: bool = True) -> Array:
        """The action for one observation or a batch, ready for the env. Tensors give a tensor."""
        random = None if deterministic else self._predict_random
        space = self.envs.single_action_space
        return inference.predict(
            self._engine.ready_actor(), self.buffer, space, observation, random
        )

    def value(self, observation: Array) -> Array:
        """The critic's estimate for one observation or a batch, in units of the env's reward."""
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
                self._progress.envs_are_in_step = False
            actor, space = self._engine.ready_actor(), envs.single_action_space
            random = None if deterministic else np.random.default_rng(seed)

            def choose(observations: Array) -> Array:
                return inference.predict(actor, self.buffer, space, observations, random)

            return run_episodes(envs, choose, episodes, seed, max_steps)
        finally:
            if envs is not given:
                envs.close()

    def close(self) -> None:
        """Closes the envs, if the agent made them."""
        if self.envs is not self._env:
            self.envs.close()


@dataclasses.dataclass
class _Progress:
    env_seed: int | None  # for the first reset only
    envs_are_in_step: bool = False  # they stand where the last rollout left them
    steps: int = 0
    metrics: Metrics | None = None
    tracker: MetricsTracker = dataclasses.field(default_factory=MetricsTracker)
