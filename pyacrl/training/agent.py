"""What every trainer shares: setting up, the training loop, and using the policy."""

import contextlib
import dataclasses
import logging
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Generic, Self, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from pyacrl import checks
from pyacrl.arrays import Array
from pyacrl.checkpoint import container
from pyacrl.config import CONFIGS, Config, EpisodicConfig, NPGConfig
from pyacrl.envs.batch import Vector
from pyacrl.envs.hosted.workers import choice
from pyacrl.envs.opening import EnvLike, require_makeable
from pyacrl.files import PathLike, write_atomically
from pyacrl.networks import statistics, watch
from pyacrl.networks.compiling import compiled
from pyacrl.networks.default import NETWORK_SETTINGS
from pyacrl.networks.distributions import Distribution
from pyacrl.presets import preset
from pyacrl.rollout.batch import Batch
from pyacrl.rollout.buffer import RolloutBuffer
from pyacrl.rollout.normalizer import Normalizer
from pyacrl.training import (
    assembly,
    assignments,
    fusion,
    placement,
    saving,
    steering,
    torch_modes,
    wrapped,
)
from pyacrl.training.evaluation import Evaluation, Evaluator
from pyacrl.training.fusion import FusedUpdate
from pyacrl.training.inference import Player
from pyacrl.training.keeping import Origin
from pyacrl.training.learner import no_preparation
from pyacrl.training.loop import Callbacks, Loop
from pyacrl.training.metrics import Metrics, Progress
from pyacrl.training.optimizer import Loss, Optimizer
from pyacrl.training.ranks import Ranks, job_size, join
from pyacrl.training.run import Run, RunOptions
from pyacrl.training.trainer import Trainer
from pyacrl.versions import versions

logger = logging.getLogger("pyacrl")
ConfigType = TypeVar("ConfigType", bound=Config)

_AS_IT_IS = contextlib.nullcontext()


def _loss(agent: "Agent[Any]", batch: Batch) -> Loss:
    return agent.loss(batch)


class Agent(Generic[ConfigType]):
    """An algorithm is a subclass with a `loss`, an `update` and that update's fused settings."""

    name: ClassVar[str]
    trainer_class: ClassVar[type[Trainer]] = Trainer
    is_capturable: ClassVar[bool] = True  # the update never asks the host what to do next
    descends_actor: ClassVar[bool] = True  # or else the optimiser moves the critic alone

    def __init__(
        self,
        env: EnvLike,
        *,
        policy: nn.Module | None = None,
        encoder: nn.Module | None = None,
        **settings: Any,
    ) -> None:
        if policy is not None and encoder is not None:
            raise ValueError("encoder goes in front of the default network, so not with policy=")
        self._has_own_encoder = encoder is not None
        self.env_source, self.ranks = env, self._join(settings.get("distributed", True))
        self._progress, self._learning = Progress(), threading.Lock()
        self._loop: Loop | None = None  # while it learns
        self._origin, self._is_seed_drawn = Origin(), settings.get("seed") is None
        me = weakref.proxy(self)  # so that dropping an agent frees its memory at once
        with contextlib.ExitStack() as undo:
            with self.ranks.together("make an agent"):
                config = assembly.resolve(self.name, env, policy, settings, self.ranks)
                self._config: ConfigType = config
                count = config.num_envs // self.ranks.size * getattr(config, "num_workers", 1)
                require_makeable(env, config.vectorization_mode, count, config.env_kwargs)
                parts = me, self.trainer_class, config, env, policy, encoder, self.ranks
                built = assembly.assemble(*parts, lambda *words: me.say(*words), undo)
            undo.pop_all()
        self.trainer, self.device_reason, self._job, fitted = built
        config = self._config = cast(ConfigType, fitted)
        seeds, learner = assembly.Seeds.of(config.seed), self.trainer.learner
        self._evaluation_seed = seeds.evaluation
        self._run_loss = compiled(_loss) if learner.network.compiles else _loss
        self._predict_random = np.random.default_rng(seeds.predict)
        self._player = Player(learner.network, self.trainer.batch, learner.buffer.is_masked)
        self._evaluator = Evaluator(self.trainer, self._progress, config, env)
        shape, normalizer = self.buffer.observation_layout.shape, self.normalizer
        self._statistics: dict[str, Any] = {"shape": shape, "statistics": normalizer.arrays}
        self._statistics["frozen"] = normalizer.frozen
        normalizer.on_edit = weakref.WeakMethod(self._notice_statistics)
        self._wrapper = wrapped.describe(self.trainer.batch)
        self._default_network = watch.signature(self.policy) if policy is None else None

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and (why := assignments.refusal(self, name)):
            raise AttributeError(why)
        super().__setattr__(name, value)

    def _join(self, is_distributed: bool) -> Ranks:
        is_episodic = issubclass(CONFIGS[self.name], EpisodicConfig)
        can_share = self.trainer_class is Trainer and self.descends_actor and not is_episodic
        if checks.flag("distributed", is_distributed) and not can_share and job_size() > 1:
            raise ValueError(
                f"{self.name.upper()} cannot train on {job_size()} ranks; PPO and A2C can. "
                "With distributed=False, each rank trains an agent of its own"
            )
        return join(is_distributed)

    @classmethod
    def from_preset(cls, env_id: EnvLike, **settings: Any) -> Self:
        """The env's own tuned settings and step budget, or else the general ones for its spaces.

        It takes any env that the constructor does. Keywords override the preset.
        """
        tuned = preset(cls.name, env_id, settings)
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
        if policy is not None:  # its weights are about to be replaced
            statistics.remember(policy, {})
        with choice.resting():  # many a loaded agent only acts
            agent = cls(arguments.pop("env"), **arguments)
        try:
            agent._go_on_from(saved, changes)
        except BaseException as error:
            error.add_note(f"while loading {saved.path}")
            agent.close()
            raise
        return agent

    @property
    def config(self) -> ConfigType:
        return self._config

    @property
    def device(self) -> torch.device:
        return self.trainer.learner.network.device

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
    def normalizer(self) -> Normalizer:
        return self.buffer.normalizer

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
        with self.trainer.current.turn:
            self.trainer.current.learner.refresh()
        return self.trainer.current.learner.unfused_because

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

    def scheduled(self, name: str, steps: int | None = None) -> float:
        """A setting that has a schedule, as it is now or after that many env steps."""
        progress, config = self._progress, self._config
        steps = progress.steps if steps is None else steps
        value = config.scheduled(name, steps, progress.schedule_starts.get(name, 0))
        if name != "learning_rate" or not (config.warmup_steps or progress.adapted_rate):
            return value
        floor, ceiling = config.rate_bounds()
        value = min(max(progress.adapted_rate or value, floor), ceiling)
        warmth = self._warmth(steps)
        return value if warmth == 1 else floor + (value - floor) * warmth

    def adapts_rate(self, steps: int) -> bool:
        """Whether the update that follows that many env steps moves its own learning rate."""
        return self._config.is_adaptive and self._warmth(steps) == 1

    def forward(self, batch: Batch) -> tuple[Distribution, Tensor]:
        """The policy's action distribution, within any masks, and the critic's values."""
        network, sequences = self.trainer.current.learner.network, batch.sequences
        memory = None if sequences is None else (sequences.state, sequences.starts)
        outputs = network.forward(batch.observations, memory)
        if sequences is not None and sequences.kept is not None:
            outputs = outputs.select(sequences.kept)
        return outputs.distribution(network.actions, batch.action_masks), outputs.values

    def run_loss(self, batch: Batch) -> Loss:
        """`loss`, and with compile=True, as one compiled function."""
        return self._run_loss(self, batch)

    def minibatches(self, batch_size: int | None = None) -> Iterator[Batch]:
        """One shuffled epoch. In a data-parallel job, this rank's share of each minibatch."""
        return self.trainer.current.learner.minibatches(batch_size)

    def standardize(self, advantages: Tensor) -> Tensor:
        """Mean 0 and standard deviation 1, over every rank's share of the minibatch."""
        return self.trainer.current.learner.standardize(advantages)

    # What users call.

    def learn(
        self,
        steps: int | None = None,
        callback: Callbacks = None,
        *,
        out: PathLike | None = None,
        resume: bool = False,
        eval_every: int | None = None,
        eval_env: EnvLike | None = None,
        eval_episodes: int | None = None,
        log_every: int | None = None,
        tensorboard: bool = False,
        progress: bool | None = None,
    ) -> Self:
        """Trains for `steps` more env steps, rounded up to whole rollouts, or up to `total_steps`.

        Args:
            callback: It, or each of a list, gets every iteration's metrics. False stops the run.
            out: A folder for the run's settings, metrics and checkpoints.
            resume: If `out` holds a run, go on with it. `steps` then counts those that it has.
            eval_every: Env steps between two scores, which also choose the best checkpoint.
            eval_env: The env to score on; by default, copies of the training env.
            eval_episodes: Of each score; 100 by default. Given alone, it asks for a final score.
            log_every: Env steps between rows of metrics; by default, 100 to 1,000 rows a run.
            tensorboard: Write the metrics for TensorBoard too.
            progress: Show a progress bar; by default, with `out`.
        """
        if self._learning.locked():
            raise RuntimeError("this agent is already learning")
        named = resume, eval_every, eval_env, eval_episodes, log_every, tensorboard, progress
        if out is None and all(each is None or each is False for each in named):
            self._origin.steps_ahead = 0
            self._train(self._new_loop(steps, callback))
            return self
        run = Run(self, RunOptions(out, *named), self._progress, self._origin)
        left = run.find_place(steps, self._resume)
        run.go(self._new_loop(left, callback), self._train)
        return self

    def log(self, name: str, value: Any) -> None:
        """Reports a number of your own, from a loss or a callback, as `metrics.logged[name]`."""
        add: Callable[[str, Any], None] = self.trainer.current.learner.logbook.add
        (torch.compiler.disable(add) if torch.compiler.is_compiling() else add)(name, value)

    def configure(self, **changes: Any) -> Self:
        """Changes settings from the next update on, between `learn` calls or in a callback.

        A rate or a coefficient that is given here is the value that its schedule goes on from.
        """
        with self.trainer.turn:
            old, progress = self._config, self._progress
            new = steering.changed(old, changes)
            if new.samples_per_step() != old.samples_per_step() or new.is_adaptive:
                assembly.require_minibatches(new, self.trainer.learner, self.ranks)
            if self._loop is not None:
                self._loop.follow(new)
            for name in steering.differences(old, new):
                progress.given.setdefault(name, getattr(old, name))
            progress.restart(steering.restarted(old, changes, not self._origin.steps_ahead))
            self._config = new
            self.trainer.new_settings |= {k: getattr(new, k) for k in changes.keys() - {"verbose"}}
            self.trainer.learner.refresh()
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
        with self.trainer.turn, self._prepared():
            return self._player.predict(observation, action_masks, episode_start, random)

    def value(self, observation: Any, *, episode_start: Any = False) -> Array:
        """The critic's estimate for one observation or a batch, in units of the env's reward.

        A recurrent critic takes it to follow those that `predict` has seen, and remembers nothing.
        """
        if not self.config.has_critic:
            raise TypeError(f"{self.name.upper()} has no critic; VPG is the same with one")
        with self.trainer.turn, self._prepared():
            return self._player.value(observation, episode_start, self.buffer.reward_scale)

    def evaluate(
        self,
        episodes: int = 100,
        env: EnvLike | None = None,
        *,
        deterministic: bool = True,
        seed: int | None = None,
        max_steps: int | None = None,
    ) -> Evaluation:
        """Plays whole episodes on fresh copies of the training env, or on `env`. Learns nothing."""
        seed = self._evaluation_seed if seed is None else seed
        with self.trainer.turn, self._prepared(), contextlib.ExitStack() as undo:
            torch_modes.use_threads(undo, self._torch_threads())
            is_learning = self._learning.locked()
            return self._evaluator(episodes, env, deterministic, seed, max_steps, is_learning)

    def state_dict(self) -> dict[str, Any]:
        """All that a run needs to go on, as docs/checkpoints.md lists it."""
        with self.trainer.turn:
            self.trainer.learner.refresh()  # so that the optimiser is that of these parameters
            state = {
                "versions": versions(),
                "algorithm": self.name,
                "subclass": self._subclass(),
                "replaced": fusion.replaced(self),
                "settings": dataclasses.asdict(self.config),
                **saving.describe_env(self.trainer.batch, self.env_source),
                "is_masked": self.buffer.is_masked,
                "network": self._kind_of_network(),
                **self.trainer.state_dict(),
                "normalizing_wrapper": self._wrapper,
                "progress": self._progress.state_dict(),
            }
        state["random"]["predict"] = self._predict_random.bit_generator.state
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        batch, config, saved = self.trainer.batch, self.config, state["settings"]
        saving.require_fit(state, batch, self.buffer.is_masked or not config.action_masks)
        if "obs_rms" in batch.statistics() and "obs_rms" not in state["wrappers"]:
            words = "the checkpoint holds no statistics for this env's NormalizeObservation wrapper"
            self.say(f"{words}, so the policy may get unfamiliar observations", logging.WARNING)
        is_same_run = config.seed == saved["seed"]
        is_same_task = config.num_envs == saved["num_envs"] and batch.task() == saving.task_in(
            state
        )
        self.trainer.load_state_dict(state, is_same_run, is_same_task)
        if state["progress"]["steps"] < self.num_timesteps:  # its folder would lose the later ones
            self._origin.checksum = None
        self._progress.load_state_dict(state["progress"])
        if is_same_run:
            self._predict_random.bit_generator.state = state["random"]["predict"]
        self._remember_statistics()

    def save(self, path: PathLike) -> None:
        """Writes one file from which `pyacrl.load` goes on. A failure leaves any old file whole.

        In a data-parallel job rank 0 writes it, and waits for no other rank.
        """
        if self.ranks.rank == 0:
            with self.trainer.turn:
                data = container.encode(self.state_dict())
            write_atomically(path, data)

    def close(self) -> None:
        """Closes the envs, if the agent made them."""
        self.trainer.close()

    def own_code(self) -> list[str]:
        """The names of the user's own classes in it, which its settings do not describe."""
        own = {"own": self.policy, "own encoder": getattr(self.policy, "encoder", None)}
        module = own.get(self._kind_of_network())
        return [x for x in (self._subclass(), module is not None and type(module).__name__) if x]

    def _subclass(self) -> str | None:
        return None if self.__module__.startswith("pyacrl.") else type(self).__name__

    def _new_loop(self, steps: int | None, callback: Callbacks) -> Loop:
        if self.trainer.batch.is_closed:
            raise RuntimeError("the agent's envs are closed")
        return Loop(self.config, self._progress, steps, callback, self.trainer.learner.logbook)

    def _train(self, loop: Loop) -> None:
        if not self._learning.acquire(blocking=False):
            raise RuntimeError("this agent is already learning")
        try:
            with contextlib.ExitStack() as undo:
                with self.trainer.turn:
                    self.trainer.learner.refresh()
                    torch_modes.learn(
                        undo, self.device, self.config.precision, self._torch_threads()
                    )
                    self._loop = loop
                loop.start_clock()
                self.trainer.run(loop)
        finally:
            self._loop = None
            self._learning.release()
            self._remember_statistics()

    def _resume(self, saved: saving.Checkpoint) -> None:
        """Takes up a run's checkpoint, as `load` would with the settings in which this differs."""
        if saved.algorithm != self.name:
            raise TypeError(
                f"{saved.path} holds {saved.algorithm.upper()}, not {self.name.upper()}"
            )
        before, seed = self._config, (saved.config if self._is_seed_drawn else self._config).seed
        try:
            own = dataclasses.replace(before, seed=seed)
            self._config = steering.resumed(
                own, saved.config, saved.tree["progress"].get("given", {})
            )
            seeds = assembly.Seeds.of(seed)
            self.trainer.collector.reseed(
                seeds.envs + self.ranks.rank * self.trainer.batch.num_envs
            )
            changes = steering.differences(saved.config, self._config)
            self._go_on_from(saved, {name: getattr(self._config, name) for name in changes})
        except BaseException as error:
            self._config = before
            error.add_note(f"while resuming from {saved.path}")
            raise
        self._evaluation_seed = seeds.evaluation

    def _go_on_from(self, saved: saving.Checkpoint, changes: dict[str, Any]) -> None:
        self.load_state_dict(saved.tree)
        self._origin.note(saved.path, saved.checksum)
        self._progress.restart(steering.restarted(saved.config, changes, False))
        for name in steering.differences(saved.config, self.config):
            self._progress.given.pop(name, None)

    def _prepared(self) -> contextlib.AbstractContextManager[Any]:
        """For using the network, which may have been changed."""
        network = self.trainer.learner.network
        if network.has_changed():
            self.trainer.learner.refresh()
        network.prepare()
        is_fused = network.core is not None
        return _AS_IT_IS if is_fused else torch_modes.acting(network.device, self.config.precision)

    def _torch_threads(self) -> int | None:
        """Where torch only runs the user's env or callbacks, the count is the user's affair."""
        uses_torch = self.trainer.learner.unfused_because or isinstance(self.config, NPGConfig)
        if not uses_torch or self.trainer.batch.gives_tensors:
            return self.config.threads
        most = self.config.threads or min(torch.get_num_threads(), self._job.threads)
        return placement.torch_threads(self._job._replace(threads=most))

    def _kind_of_network(self) -> str:
        if self._default_network != watch.signature(self.policy):
            return "own"
        return "own encoder" if self._has_own_encoder else "default"

    def _warmth(self, steps: int) -> float:
        first = self._progress.schedule_starts.get("warmup_steps", 0)
        return self._config.warmth(max(steps - first, 0))

    def _notice_statistics(self) -> None:
        self.trainer.has_new_statistics = True
        self._remember_statistics()

    def _remember_statistics(self) -> None:
        if self.num_timesteps or self.normalizer.is_fitted:
            batch = self.trainer.batch
            self._statistics["wrappers"] = batch.statistics() if batch.has_statistics else {}
            statistics.remember(self.policy, self._statistics)
