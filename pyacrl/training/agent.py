"""What every trainer shares: setting up, the training loop, and using the policy."""

import contextlib
import dataclasses
import logging
import math
import secrets
import threading
import weakref
from collections.abc import Iterator
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from pyacrl import checks, machine
from pyacrl.arrays import HOST, Array
from pyacrl.checkpoint import container
from pyacrl.config import CONFIGS, Config, EpisodicConfig
from pyacrl.envs.batch import EnvBatch, Vector
from pyacrl.envs.native.batch import NativeBatch, copy_of
from pyacrl.envs.opening import EnvLike, is_native, open_batch, ready
from pyacrl.files import PathLike, write_atomically
from pyacrl.networks.default import NETWORK_SETTINGS, default_policy
from pyacrl.networks.distributions import Distribution
from pyacrl.networks.network import Network
from pyacrl.presets import preset
from pyacrl.rollout.batch import Batch
from pyacrl.rollout.buffer import RolloutBuffer
from pyacrl.training import placement, saving
from pyacrl.training.evaluation import Evaluation, require_same_spaces, run_episodes
from pyacrl.training.fusion import FusedUpdate
from pyacrl.training.inference import Player
from pyacrl.training.learner import Learner, no_preparation
from pyacrl.training.loop import Callbacks, Loop
from pyacrl.training.metrics import Metrics, Progress
from pyacrl.training.optimizer import Loss, Optimizer
from pyacrl.training.ranks import Ranks, job_size, join
from pyacrl.training.trainer import Trainer
from pyacrl.versions import versions

logger = logging.getLogger("pyacrl")
ConfigType = TypeVar("ConfigType", bound=Config)

_EACH_RANKS = ("seed", "device", "threads", "verbose")  # settings on which ranks may differ


class Agent(Generic[ConfigType]):
    """An algorithm is a subclass with a `loss`, an `update` and that update's fused settings."""

    name: ClassVar[str]
    trainer_class: ClassVar[type[Trainer]] = Trainer
    is_capturable: ClassVar[bool] = True  # the update never asks the host what to do next
    descends_actor: ClassVar[bool] = True  # or else the optimiser moves the critic alone

    def __init__(self, env: EnvLike, *, policy: nn.Module | None = None, **settings: Any) -> None:
        self.env_source = env
        self.ranks = self._join(settings.get("distributed", True))
        self._progress, self._learning = Progress(), threading.Lock()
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
                batch = open_batch(env, config.vectorization_mode, count, env_seed, config.threads)
                undo.callback(batch.close)
                self._set_up(batch, policy, weights_seed, noise_seed ^ self.ranks.rank, env_seed)
            undo.pop_all()

    def _join(self, is_distributed: bool) -> Ranks:
        is_episodic = issubclass(CONFIGS[self.name], EpisodicConfig)
        can_share = self.trainer_class is Trainer and self.descends_actor and not is_episodic
        if checks.flag("distributed", is_distributed) and not can_share and job_size() > 1:
            raise ValueError(
                f"{self.name.upper()} cannot train on {job_size()} ranks; PPO and A2C can. "
                "With distributed=False, each rank trains an agent of its own"
            )
        return join(is_distributed)

    @torch.inference_mode(False)  # or the weights could never be trained
    def _set_up(
        self,
        batch: EnvBatch,
        policy: nn.Module | None,
        weights_seed: int,
        noise_seed: int,
        seed: int,
    ) -> None:
        config, ranks, is_default = self.config, self.ranks, policy is None
        batch.probe(seed)
        if policy is None:
            policy = default_policy(
                config, batch.observation_space, batch.action_space, weights_seed
            )
        # A checkpoint can rebuild the network for as long as it still prints like this.
        self._default_layers = repr(policy) if is_default else None
        self.device, self.device_reason = placement.choose_device(config, policy, batch.device)
        self.say(f"device {self.device}: {self.device_reason}")
        storage = placement.storage_device(self.device)
        if isinstance(batch, NativeBatch) and batch.is_owned and storage != "cpu":
            batch = copy_of(batch.envs, batch.num_envs, None, device=storage)
        buffer = RolloutBuffer(
            *(config.n_steps, batch.num_envs, batch.observation_layout, batch.action_layout),
            gamma=config.gamma,
            gae_lambda=getattr(config, "gae_lambda", 1.0),
            normalize_observations=config.normalize,
            normalize_rewards=config.normalize,
            action_masks=batch.gives_masks and config.action_masks,
            state_size=getattr(policy, "recurrent_state_size", 0),
            sequence_length=getattr(config, "sequence_length", 1),
            seed=noise_seed,
            device=storage,
            threads=config.threads,
        )
        batch.prepare(buffer.place, buffer.is_masked or (None if config.action_masks else False))
        if buffer.is_masked:
            self.say(f"using the action masks of {batch.name}")
        ranks.require_same(
            {
                "the kind of device": self.device.type,
                "the kind of storage": storage.partition(":")[0],
                "the observation shape": batch.observation_layout.shape,
            }
        )
        if config.samples_per_step() < config.n_steps * config.num_envs:
            ranks.share("batch_size", config.samples_per_step())
        shape = buffer.normalizer.encoding, batch.action_layout, self.device, config
        network = Network(policy.to(self.device), *shape)
        me = weakref.proxy(self)  # so that dropping an agent frees its memory at once
        learner = Learner(me, config, network, buffer, batch.has_gaps, ranks, lambda *x: me.say(*x))
        self.trainer = self.trainer_class(config, batch, learner, seed, ranks)
        self._player = Player(network, batch, buffer.is_masked)
        machine.reuse_freed_memory()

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
            if ignored := [name for name in NETWORK_SETTINGS if name in settings]:
                raise ValueError(f"{ignored[0]} shapes the default network, so not with policy=")
        if (envs := ready(env)) is not None:
            total = envs.num_envs * self.ranks.size
            if settings.get("num_envs", total) != total:
                each = f" on each of {self.ranks.size} ranks" if self.ranks.size > 1 else ""
                raise ValueError(
                    f"num_envs is {config.num_envs}, but the env has {envs.num_envs}{each}"
                )
            config = dataclasses.replace(config, num_envs=total)
        shared = {name: value for name, value in vars(config).items() if name not in _EACH_RANKS}
        self.ranks.require_same({"the algorithm": self.name} | shared)
        seed = secrets.randbits(63) if config.seed is None else config.seed
        seed = self.ranks.collect("sharing the seed", seed)[0]
        return dataclasses.replace(config, seed=seed)  # type: ignore[no-any-return]

    @classmethod
    def from_preset(cls, env_id: str, **settings: Any) -> Self:
        """The tuned settings and step budget for an env. Keywords override them."""
        tuned = preset(cls.name, env_id)
        if settings.get("policy") is not None:
            tuned = {name: value for name, value in tuned.items() if name not in NETWORK_SETTINGS}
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
        saved = saving.Checkpoint(path, changes.setdefault("distributed", True))
        return cls.from_checkpoint(saved, env, policy=policy, **changes)

    @classmethod
    def from_checkpoint(
        cls,
        saved: saving.Checkpoint,
        env: EnvLike | None = None,
        *,
        policy: nn.Module | None = None,
        **changes: Any,
    ) -> Self:
        """`load`, from a file that has been read."""
        if cls.name != saved.algorithm:
            raise TypeError(f"{saved.path} holds {saved.algorithm.upper()}, not {cls.__name__}")
        arguments = saved.arguments(env, policy, changes)
        agent = cls(arguments.pop("env"), **arguments)
        try:
            agent.load_state_dict(saved.tree)
        except BaseException as error:
            error.add_note(f"while loading {saved.path}")
            agent.close()
            raise
        return agent

    @property
    def config(self) -> ConfigType:
        return self._config

    @property
    def envs(self) -> Vector:
        return self.trainer.current.batch.envs

    @property
    def policy(self) -> nn.Module:
        """The one home of the weights. Both engines work on its parameters in place."""
        return self.trainer.current.learner.network.policy

    @property
    def buffer(self) -> RolloutBuffer:
        return self.trainer.current.learner.buffer

    @property
    def optimizer(self) -> Optimizer:
        return self.trainer.current.learner.optimizer

    @property
    def engine(self) -> str:
        """Which engine runs the update: "fused" or "torch"."""
        return "fused" if self.engine_reason is None else "torch"

    @property
    def engine_reason(self) -> str | None:
        """Why the update does not run on the fused engine, if it does not."""
        self.trainer.learner.refresh()
        return self.trainer.learner.unfused_because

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

    # Runs between a rollout and its update, on either engine. Returns any of `Metrics`.
    before_descent = no_preparation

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
        network, sequences = self.trainer.current.learner.network, batch.sequences
        memory = None if sequences is None else (sequences.state, sequences.starts)
        outputs = network.forward(batch.observations, memory)
        if sequences is not None and sequences.kept is not None:
            outputs = outputs.select(sequences.kept)
        return outputs.distribution(network.actions, batch.action_masks), outputs.values

    def minibatches(self, batch_size: int | None = None) -> Iterator[Batch]:
        """One shuffled epoch. In a data-parallel job, this rank's share of each minibatch."""
        return self.trainer.current.learner.minibatches(batch_size)

    def standardize(self, advantages: Tensor) -> Tensor:
        """Mean 0 and standard deviation 1, over every rank's share of the minibatch."""
        return self.trainer.current.learner.standardize(advantages)

    # What users call.

    def learn(self, steps: int | None = None, callback: Callbacks = None) -> Self:
        """Trains for `steps` more env steps, rounded up to whole rollouts, or up to `total_steps`.

        `callback`, or each of a list, gets every iteration's metrics. False from one stops the run.
        """
        loop = Loop(self.config, self._progress, steps, callback)
        if not self._learning.acquire(blocking=False):
            raise RuntimeError("this agent is already learning")
        try:
            if self.envs.closed:
                raise RuntimeError("the agent's envs are closed")
            with placement.torch_settings(self.config, self.device):
                self.trainer.learner.refresh()
                self.trainer.run(loop)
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
        self._prepare()
        return self._player.predict(observation, action_masks, episode_start, random)

    def value(self, observation: Any, *, episode_start: Any = False) -> Array:
        """The critic's estimate for one observation or a batch, in units of the env's reward.

        A recurrent critic takes it to follow those that `predict` has seen, and remembers nothing.
        """
        if not self.config.has_critic:
            raise TypeError(f"{self.name.upper()} has no critic; VPG is the same with one")
        self._prepare()
        return self._player.value(observation, episode_start, self.buffer.reward_scale)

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
        own, config, is_masked = self.trainer.batch, self.config, self.buffer.is_masked
        batch = self._open_for_evaluation(env, episodes, seed)
        try:
            require_same_spaces(batch, own)
            player = Player(self._prepare(), batch, is_masked)
            with batch.evaluating(own if env is None or env is self.env_source else batch):
                if env is not None and config.action_masks and not is_masked:
                    batch.probe(seed)
                    is_masked = batch.gives_masks
                batch.prepare(HOST, is_masked)
                random = None if deterministic else np.random.default_rng(seed)
                return run_episodes(batch, player, random, episodes, seed, max_steps)
        except Exception as error:
            error.add_note(f"while evaluating on {batch.name}")
            raise
        finally:
            if batch.identity & own.identity:
                self.trainer.collector.restart()
            batch.close()

    def _open_for_evaluation(self, env: EnvLike | None, episodes: int, seed: int) -> EnvBatch:
        own, threads = self.trainer.batch, self.config.threads
        if env is None and own.make_copy is not None:
            return own.copy(min(episodes, own.width), seed, threads)
        count = min(episodes, NativeBatch.width if is_native(env, "auto") else 1)
        return open_batch(
            self.env_source if env is None else env, "auto", count, seed, threads, False
        )

    def _prepare(self) -> Network:
        """Before the network is used: it may have been changed."""
        learner = self.trainer.learner
        if learner.network.has_changed():
            learner.refresh()
        learner.network.prepare()
        return learner.network

    def state_dict(self) -> dict[str, Any]:
        """All that a run needs to go on, as docs/checkpoints.md lists it."""
        self.trainer.learner.refresh()  # so that the optimiser is that of the present parameters
        is_stock = type(self).__module__.startswith("pyacrl.")
        state = {
            "versions": versions(),
            "algorithm": self.name,
            "subclass": None if is_stock else type(self).__name__,
            "settings": dataclasses.asdict(self.config),
            **saving.describe_env(self.trainer.batch, self.env_source),
            "is_masked": self.buffer.is_masked,
            "network": "default" if self._default_layers == repr(self.policy) else "own",
            **self.trainer.state_dict(),
            "progress": self._progress.state_dict(),
        }
        state["random"]["predict"] = self._predict_random.bit_generator.state
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        batch, config, saved = self.trainer.batch, self.config, state["settings"]
        saving.require_same_spaces(state, batch)
        if state["is_masked"] and config.action_masks and not self.buffer.is_masked:
            raise ValueError(
                f"the checkpoint was trained with action masks, but {batch.name} gives none: "
                "load it with action_masks=False to do without"
            )
        is_same_run = config.seed == saved["seed"]
        is_same_task = (config.num_envs, batch.task()) == (
            saved["num_envs"],
            saving.saved_task(state),
        )
        self.trainer.load_state_dict(state, is_same_run, is_same_task)
        self._progress.load_state_dict(state["progress"])
        if is_same_run:
            self._predict_random.bit_generator.state = state["random"]["predict"]
        if ("obs_rms" in state["wrappers"]) != ("obs_rms" in batch.statistics()):
            had, has = ("the", "no such") if "obs_rms" in state["wrappers"] else ("no", "such a")
            self.say(
                f"the checkpoint holds {had} statistics of a NormalizeObservation wrapper, and "
                f"there is {has} wrapper here: the policy may get unfamiliar observations",
                logging.WARNING,
            )

    def save(self, path: PathLike) -> None:
        """Writes one file from which `pyacrl.load` goes on. A failure leaves any old file whole.

        In a data-parallel job rank 0 writes it, and waits for no other rank.
        """
        if self.ranks.rank == 0:
            write_atomically(path, container.encode(self.state_dict()))

    def close(self) -> None:
        """Closes the envs, if the agent made them."""
        self.trainer.close()
