"""Making an agent, and reading its parts."""

import contextlib
import logging
import threading
import weakref
from typing import Any, ClassVar, Generic, Self, TypeVar, cast

import numpy as np
import torch
from torch import nn

from pyacrl import checks
from pyacrl.config import CONFIGS, Config, EpisodicConfig, NPGConfig
from pyacrl.envs.batch import Vector
from pyacrl.envs.opening import EnvLike, require_makeable
from pyacrl.networks import statistics, watch
from pyacrl.networks.compiling import compiled
from pyacrl.networks.default import NETWORK_SETTINGS
from pyacrl.presets import preset
from pyacrl.rollout.batch import Batch
from pyacrl.rollout.buffer import RolloutBuffer
from pyacrl.rollout.normalizer import Normalizer
from pyacrl.training import (
    assembly,
    assignments,
    placement,
    wrapped,
)
from pyacrl.training.evaluation import Evaluator
from pyacrl.training.inference import Player
from pyacrl.training.keeping import Origin
from pyacrl.training.loop import Loop
from pyacrl.training.metrics import Metrics, Progress
from pyacrl.training.optimizer import Loss, Optimizer
from pyacrl.training.ranks import Ranks, job_size, join
from pyacrl.training.trainer import Trainer

logger = logging.getLogger("pyacrl")
ConfigType = TypeVar("ConfigType", bound=Config)


def _loss(agent: Any, batch: Batch) -> Loss:
    loss: Loss = agent.loss(batch)
    return loss


class AgentBase(Generic[ConfigType]):
    name: ClassVar[str]
    """The algorithm's name in lower case, as `--algo` and checkpoints spell it."""
    trainer_class: ClassVar[type[Trainer]] = Trainer
    is_capturable: ClassVar[bool] = True
    """Whether `update` can be a CUDA graph. Make it False if `update` branches on a tensor."""
    descends_actor: ClassVar[bool] = True  # or else the optimiser moves the critic alone
    device_reason: str
    """Why the agent is on its `device`, in a sentence."""

    def __init__(
        self,
        env: EnvLike,
        *,
        policy: nn.Module | None = None,
        encoder: nn.Module | None = None,
        **settings: Any,
    ) -> None:
        """The constructor opens the envs and builds the network. It trains nothing.

        Args:
            env: A Gymnasium id, a function that makes an env, a single env or a vector env. A
                function is called once for each of `num_envs`.
            policy: A module of your own, in place of the default network.
            encoder: A module of your own that turns observations into features, in front of the
                default network. It cannot be given together with `policy`.
            **settings: Any of the algorithm's settings, such as `num_envs=8` or `gamma=0.98`.
        """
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

    @classmethod
    def from_preset(cls, env_id: EnvLike, **settings: Any) -> Self:
        """Makes an agent with settings that suit the env, in place of the plain defaults.

        An env id that has a preset of its own gets those tuned settings and their step budget.
        Any other env gets the general preset, which is chosen from its spaces.

        Args:
            env_id: Any env that the constructor takes.
            **settings: Settings that override the preset's, and any `policy` or `encoder`.

        Returns:
            An untrained agent.
        """
        tuned = preset(cls.name, env_id, settings)
        if settings.get("policy") is not None:
            tuned = {name: value for name, value in tuned.items() if name not in NETWORK_SETTINGS}
        return cls(env_id, **(tuned | settings))

    @property
    def config(self) -> ConfigType:
        """The present settings, as a frozen dataclass. Change them with `configure`."""
        return self._config

    @property
    def device(self) -> torch.device:
        """The device that holds the network."""
        return self.trainer.learner.network.device

    @property
    def envs(self) -> Vector:
        """The training envs, as a vector env."""
        return self.trainer.current.batch.envs

    @property
    def policy(self) -> nn.Module:
        """The network. Both engines train its parameters in place, so you may edit them."""
        return self.trainer.current.learner.network.policy

    @property
    def buffer(self) -> RolloutBuffer:
        """The storage that holds the latest rollout."""
        return self.trainer.current.learner.buffer

    @property
    def normalizer(self) -> Normalizer:
        """The running statistics of observations and rewards, for `normalize=True`."""
        return self.buffer.normalizer

    @property
    def optimizer(self) -> Optimizer:
        """The optimiser. It also has the scheduled `clip_range` and `ent_coef`, for a `loss`."""
        return self.trainer.current.learner.optimizer

    @property
    def engine(self) -> str:
        """What runs the update: "fused", which is native code, or "torch", which is autograd."""
        return "fused" if self.engine_reason is None else "torch"

    @property
    def engine_reason(self) -> str | None:
        """Why the update does not run on the fused engine, or None if it does."""
        with self.trainer.current.turn:
            self.trainer.current.learner.refresh()
        return self.trainer.current.learner.unfused_because

    @property
    def num_timesteps(self) -> int:
        """The env steps trained on so far, over all envs and all `learn` calls."""
        return self._progress.steps

    @property
    def metrics(self) -> Metrics | None:
        """The metrics of the latest iteration, or None before the first."""
        return self._progress.metrics

    def say(self, message: str, level: int = logging.INFO) -> None:
        """Sends a message to the `pyacrl` logger, and prints it if the agent is verbose."""
        logger.log(level, message)
        if self.config.verbose and not self.ranks.rank and level < logging.WARNING:
            print(message, flush=True)

    def close(self) -> None:
        """Closes the envs that the agent made. Envs that you passed ready made stay open."""
        self.trainer.close()

    def _join(self, is_distributed: bool) -> Ranks:
        is_episodic = issubclass(CONFIGS[self.name], EpisodicConfig)
        can_share = self.trainer_class is Trainer and self.descends_actor and not is_episodic
        if checks.flag("distributed", is_distributed) and not can_share and job_size() > 1:
            raise ValueError(
                f"{self.name.upper()} cannot train on {job_size()} ranks; PPO and A2C can. "
                "With distributed=False, each rank trains an agent of its own"
            )
        return join(is_distributed)

    def _torch_threads(self) -> int | None:
        """Where torch only runs the user's env or callbacks, the count is the user's affair."""
        uses_torch = self.trainer.learner.unfused_because or isinstance(self.config, NPGConfig)
        if not uses_torch or self.trainer.batch.gives_tensors:
            return self.config.threads
        most = self.config.threads or min(torch.get_num_threads(), self._job.threads)
        return placement.torch_threads(self._job._replace(threads=most))

    def _notice_statistics(self) -> None:
        self.trainer.has_new_statistics = True
        self._remember_statistics()

    def _remember_statistics(self) -> None:
        if self.num_timesteps or self.normalizer.is_fitted:
            batch = self.trainer.batch
            self._statistics["wrappers"] = batch.statistics() if batch.has_statistics else {}
            statistics.remember(self.policy, self._statistics)
