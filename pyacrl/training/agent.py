"""What every trainer shares: setting up, the training loop, and using the policy."""

import contextlib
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
from pyacrl.arrays import FLOAT64, HOST, Array
from pyacrl.checkpoint.saving import snapshot
from pyacrl.config import CONFIGS, Config
from pyacrl.envs import NativeVectorEnv, native_envs
from pyacrl.envs.hosted.statistics import frozen_statistics
from pyacrl.envs.opening import EnvLike, LocalEnvs, Vector, adapted, env_name, open_envs, origin
from pyacrl.envs.stepping import probe, stepper_for
from pyacrl.files import PathLike, write_atomically
from pyacrl.networks.default import NETWORK_SETTINGS, default_policy
from pyacrl.networks.distributions import Distribution
from pyacrl.networks.protocol import run_policy
from pyacrl.presets import preset
from pyacrl.rollout.batch import Batch
from pyacrl.rollout.buffer import RolloutBuffer
from pyacrl.spaces import action_layout, observation_layout
from pyacrl.training import inference, placement
from pyacrl.training.engine import Engine
from pyacrl.training.evaluation import Evaluation, run_episodes
from pyacrl.training.fusion import FusedUpdate
from pyacrl.training.loop import Callbacks, Loop, Progress
from pyacrl.training.metrics import Metrics
from pyacrl.training.optimizer import Loss, Optimizer
from pyacrl.training.parallel import ParallelEngine
from pyacrl.training.ranks import Group, Ranks, job_size, join

logger = logging.getLogger("pyacrl")
ConfigType = TypeVar("ConfigType", bound=Config)

_NETWORK_SETTINGS = NETWORK_SETTINGS
_EACH_RANKS = ("seed", "device", "threads", "verbose")  # settings on which ranks may differ


class Agent(Generic[ConfigType]):
    """An algorithm is a subclass with a `loss`, an `update` and that update's fused settings."""

    name: ClassVar[str]
    engine_class: ClassVar[type[Engine]] = Engine  # how experience is gathered
    is_capturable: ClassVar[bool] = True  # the update never asks the host what to do next
    descends_actor: ClassVar[bool] = True  # or else the optimiser moves the critic alone

    def __init__(self, env: EnvLike, *, policy: nn.Module | None = None, **settings: Any) -> None:
        env = self._env = adapted(env)
        self.ranks = self._join(settings.get("distributed", True))
        with contextlib.ExitStack() as undo:
            with self.ranks.together("make an agent"):
                config = self._config = self._resolve(env, policy, settings)
                count = self.ranks.share("num_envs", config.num_envs)
                # Unrelated streams, so that seed 1's env 0 is not seed 0's env 1.
                weights_seed, noise_seed, env_seed, self._evaluation_seed, predict_seed = (
                    int(word) >> 2 for word in np.random.SeedSequence(config.seed).generate_state(5)
                )
                self._predict_random = np.random.default_rng(predict_seed)
                env_seed += self.ranks.rank * count  # the job's env i has one seed, however shared
                mode = config.vectorization_mode
                self.envs = open_envs(env, count, config.threads, mode, env_seed)
                if self.envs is not env:
                    undo.callback(lambda: self.envs.close())  # whichever they are by then
                self._set_up(policy, weights_seed, noise_seed ^ self.ranks.rank, env_seed)
            undo.pop_all()

    def _join(self, is_distributed: bool) -> Ranks:
        can_share = self.engine_class is Engine and self.descends_actor
        if checks.flag("distributed", is_distributed) and not can_share and job_size() > 1:
            raise ValueError(
                f"{self.name.upper()} cannot train on {job_size()} ranks; PPO and A2C can. "
                "With distributed=False, each rank trains an agent of its own"
            )
        return join(is_distributed)

    @torch.inference_mode(False)  # or the weights could never be trained
    def _set_up(
        self, policy: nn.Module | None, weights_seed: int, noise_seed: int, env_seed: int
    ) -> None:
        config = self.config
        observed, acted = self.envs.single_observation_space, self.envs.single_action_space
        layouts = observation_layout(observed), action_layout(acted)
        gives_masks, env_device = probe(self.envs, env_seed)
        is_default = policy is None
        if policy is None:
            policy = default_policy(config, observed, acted, weights_seed)
        # A checkpoint can rebuild the network for as long as it still prints like this.
        self._default_layers = repr(policy) if is_default else None
        self.device = self._choose_device(policy, env_device)
        self._policy = policy.to(self.device)
        storage = placement.storage_device(self.device)
        is_own = isinstance(self._env, str)
        if is_own and isinstance(self.envs, NativeVectorEnv) and storage != "cpu":
            self.envs = self.envs.sibling(self.envs.num_envs, device=storage)
        self.buffer = RolloutBuffer(
            config.n_steps,
            self.envs.num_envs,
            *layouts,
            gamma=config.gamma,
            gae_lambda=getattr(config, "gae_lambda", 1.0),
            normalize_observations=config.normalize,
            normalize_rewards=config.normalize,
            action_masks=gives_masks and config.action_masks,
            state_size=getattr(policy, "recurrent_state_size", 0),
            sequence_length=getattr(config, "sequence_length", 1),
            seed=noise_seed,
            device=storage,
            threads=config.threads,
        )
        if self.buffer.is_masked:
            self.say(f"using the action masks of {env_name(self.envs)}")
        self._player = inference.Player(self.buffer)
        self._progress = Progress()
        self._learning = threading.Lock()
        engine_class = ParallelEngine if isinstance(self.ranks, Group) else self.engine_class
        self._engine = engine_class(self, env_seed)

    def _resolve(
        self, env: EnvLike, policy: nn.Module | None, settings: dict[str, Any]
    ) -> ConfigType:
        is_recurrent = settings.get("recurrent") or getattr(policy, "recurrent_state_size", 0)
        if is_recurrent and not CONFIGS[self.name].takes_recurrence:
            raise ValueError(
                f"{self.name.upper()} cannot train a recurrent policy; PPO and A2C can"
            )
        config: Any = CONFIGS[self.name].from_settings(settings)
        if policy is not None:
            if not isinstance(policy, nn.Module):
                raise TypeError(f"policy must be a torch.nn.Module, not {policy!r}")
            if ignored := [name for name in _NETWORK_SETTINGS if name in settings]:
                raise ValueError(f"{ignored[0]} shapes the default network, so not with policy=")
        if isinstance(env, VectorEnv):
            total = env.num_envs * self.ranks.size
            if settings.get("num_envs", total) != total:
                each = f" on each of {self.ranks.size} ranks" if self.ranks.size > 1 else ""
                raise ValueError(
                    f"num_envs is {config.num_envs}, but the env has {env.num_envs}{each}"
                )
            config = dataclasses.replace(config, num_envs=total)
        shared = {name: value for name, value in vars(config).items() if name not in _EACH_RANKS}
        self.ranks.require_same({"the algorithm": self.name} | shared)
        seed = secrets.randbits(63) if config.seed is None else config.seed
        seed = self.ranks.collect("sharing the seed", seed)[0]
        return dataclasses.replace(config, seed=seed)  # type: ignore[no-any-return]

    def _choose_device(self, policy: nn.Module, env_device: str) -> torch.device:
        homes = [*(str(parameter.device) for parameter in policy.parameters()), env_device]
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

        saved = Checkpoint(path, join(changes.setdefault("distributed", True)))
        return cast(Self, saved.restore(cls, env, policy, changes))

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
        if self.config.verbose and not self.ranks.rank and level < logging.WARNING:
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

    def forward(self, batch: Batch) -> tuple[Distribution, Tensor]:
        """The policy's action distribution, within any masks, and the critic's values."""
        config, actions, sequences = self.config, self.buffer.action_layout, batch.sequences
        memory = None if sequences is None else (sequences.state, sequences.starts)
        outputs = run_policy(
            self.policy, batch.observations, actions, config.precision, config.has_critic, memory
        )
        if sequences is not None and sequences.kept is not None:
            outputs = outputs.select(sequences.kept)
        return outputs.distribution(actions, batch.action_masks), outputs.values

    def minibatches(self, batch_size: int | None = None) -> Iterator[Batch]:
        """One shuffled epoch. In a data-parallel job, this rank's share of each minibatch."""
        return self._engine.minibatches(batch_size)

    def standardize(self, advantages: Tensor) -> Tensor:
        """Mean 0 and standard deviation 1, over every rank's share of the minibatch."""
        return self._engine.standardize(advantages)

    # What users call.

    def learn(self, steps: int | None = None, callback: Callbacks = None) -> Self:
        """Trains for `steps` more env steps, rounded up to whole rollouts, or up to `total_steps`.

        `callback`, or each of a list, gets every iteration's metrics. False from one stops the run.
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

    def predict(
        self,
        observation: Any,
        deterministic: bool = True,
        *,
        action_masks: Any = None,
        episode_start: Any = False,
    ) -> Array:
        """The action for one observation or a batch, ready for the env. Tensors give a tensor.

        A recurrent policy remembers earlier calls, and forgets them where `episode_start` is True.
        """
        random = None if deterministic else self._predict_random
        actor = self._engine.ready_actor()
        return self._player.predict(
            actor, self.envs, observation, action_masks, episode_start, random
        )

    def value(self, observation: Any, *, episode_start: Any = False) -> Array:
        """The critic's estimate for one observation or a batch, in units of the env's reward.

        A recurrent critic takes it to follow those that `predict` has seen, and remembers nothing.
        """
        if not self.config.has_critic:
            raise TypeError(f"{self.name.upper()} has no critic; VPG is the same with one")
        return self._player.value(self._engine.ready_actor(), observation, episode_start)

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
        given = self._env if env is None else adapted(env)
        is_own = env is None
        envs = self._open_for_evaluation(given, is_own, episodes, seed)
        try:
            inference.require_same_spaces(envs, self.envs)
            if origin(envs) is origin(self.envs):  # a foreign batch cannot be copied
                self._engine.cursor.is_in_step = False
            actor, player = self._engine.ready_actor(), inference.Player(self.buffer)
            random = None if deterministic else np.random.default_rng(seed)

            def choose(starts: Array) -> Array:
                inference.require_sound(self.buffer.observation_layout, stepper.observations)
                return player.choose(actor, stepper.observations, stepper.masks, starts, random)

            with frozen_statistics(envs, self.envs if given is self._env else envs):
                is_masked = self.buffer.is_masked or (
                    not is_own and self.config.action_masks and probe(envs, seed)[0]
                )
                stepper = stepper_for(envs, is_masked, HOST, FLOAT64)
                return run_episodes(stepper, choose, episodes, seed, max_steps)
        except Exception as error:
            error.add_note(f"while evaluating on {env_name(envs)}")
            raise
        finally:
            if envs is not given:
                envs.close()

    def _open_for_evaluation(self, env: EnvLike, is_own: bool, episodes: int, seed: int) -> Vector:
        config = self.config
        if is_own and type(self.envs) is NativeVectorEnv:
            return self.envs.sibling(min(episodes, 4096))
        mode = config.vectorization_mode if is_own else "auto"
        if mode == "auto" and isinstance(env, str) and env in native_envs():
            count = 4096
        else:  # more copies help only where they step side by side
            count = self.envs.num_envs if is_own and type(self.envs) is not LocalEnvs else 1
        return open_envs(env, min(episodes, count), config.threads, mode, seed, for_training=False)

    def save(self, path: PathLike) -> None:
        """Writes one file from which `pyacrl.load` goes on. A failure leaves any old file whole.

        In a data-parallel job rank 0 writes it, and waits for no other rank.
        """
        if self.ranks.rank == 0:
            write_atomically(path, snapshot(self))

    def close(self) -> None:
        """Closes the envs, if the agent made them."""
        self._engine.close()
        if self.envs is not self._env:
            self.envs.close()
