"""Turns a rollout into new weights, by the fastest means that computes what the algorithm says."""

import logging
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from pyacrl import losses, native
from pyacrl.arrays import copy_arrays, to_tensor
from pyacrl.config import Config, EpisodicConfig
from pyacrl.networks.fused import Unfusable, parts_of, require_plain_gradients
from pyacrl.networks.network import Network
from pyacrl.rollout.batch import Batch
from pyacrl.rollout.buffer import RolloutBuffer
from pyacrl.rollout.sequences import is_padded, sequence_minibatches
from pyacrl.training import fusion, steering
from pyacrl.training.graphs import Graphs, Say
from pyacrl.training.joint import JointMinibatch
from pyacrl.training.logbook import Logbook
from pyacrl.training.optimizer import Optimizer
from pyacrl.training.placement import prefers_torch_on_card
from pyacrl.training.ranks import Group, Ranks


class Algorithm(Protocol):
    """What training asks of an agent."""

    is_capturable: ClassVar[bool]
    descends_actor: ClassVar[bool]

    @property
    def config(self) -> Any: ...
    def configure(self, **changes: Any) -> Any: ...
    def before_descent(self) -> dict[str, float]: ...
    def update(self) -> None: ...
    def fused_update(self) -> fusion.FusedUpdate: ...
    def scheduled_clip_range(self) -> float: ...
    def scheduled(self, name: str, steps: int | None = None) -> float: ...
    def adapts_rate(self, steps: int) -> bool: ...


def no_preparation(_: object) -> dict[str, float]:
    return {}


def _is_steered(config: Config) -> bool:
    return config.is_adaptive or getattr(config, "ent_coef_schedule", "constant") != "constant"


class Learner:
    optimizer_class: type[Optimizer] = Optimizer
    optimizer: Optimizer
    graphs: Graphs
    _bound: tuple[Any, Any]  # a storage, and the native learner on it
    _fused: Any  # the native network that learns, or None
    unfused_because: str | None

    def __init__(
        self,
        algorithm: Algorithm,
        config: Config,
        network: Network,
        buffer: RolloutBuffer,
        has_gaps: bool,
        ranks: Ranks,
        say: Say,
        shared: Optimizer | None = None,
    ) -> None:
        """With `shared`, gradients are taken on a snapshot of its weights, and applied to those."""
        self.algorithm, self.network, self.buffer = algorithm, network, buffer
        self._config, self._ranks, self._say, self._shared = config, ranks, say, shared
        self._has_gaps, self._is_uneven = has_gaps, has_gaps or is_padded(buffer)
        self.joint = JointMinibatch(ranks, self._is_uneven) if isinstance(ranks, Group) else None
        self._normalizes, self._is_steered = bool(buffer.normalizer.arrays), _is_steered(config)
        self.logbook = Logbook()
        self._stopped = buffer.report[native.cpu().REPORT.index("stopped")]  # a view on a card
        self._definition: list[Any] = []
        self.version = 0  # counts the changes that `refresh` has found
        if not any(parameter.requires_grad for parameter in network.policy.parameters()):
            raise ValueError("the policy has no parameters to train")
        self.refresh()

    def refresh(self) -> None:
        """Chooses the engine afresh if the module or the algorithm has changed."""
        if self.version and self.is_behind:
            self._take_settings(self.algorithm.config)
        definition = fusion.definition(self.algorithm)
        if self.network.has_changed() or definition != self._definition:
            with torch.inference_mode(False):
                self._bind_optimizer()
                self._choose_engine()
            card = self.network.device if self.buffer.place.is_gpu else None
            self.graphs = Graphs(card, self._config, self.network.policy, self.algorithm, self._say)
            self._definition, self.version = definition, self.version + 1

    @property
    def is_behind(self) -> bool:
        """Whether the algorithm has been configured since `refresh`."""
        return self.algorithm.config is not self._config

    def steer(self, steps: int) -> float | None:
        """Sets what is scheduled for an update. Returns its rate, or None if that is to adapt."""
        algorithm, config = self.algorithm, self._config
        rate = algorithm.scheduled("learning_rate", steps)
        self.optimizer.set_schedule(rate, algorithm.scheduled_clip_range())
        if not self._is_steered:
            return rate
        ent_coef, adapts = getattr(config, "ent_coef", 0), algorithm.adapts_rate(steps)
        scale = algorithm.scheduled("ent_coef", steps) / ent_coef if ent_coef else 1.0
        self.optimizer.set_steering(scale, getattr(config, "target_kl", 0) if adapts else 0.0)
        return None if adapts else rate

    def follow(self, policy: nn.Module, shared: Optimizer) -> None:
        """Goes on with a new copy of the module whose weights `shared` moves."""
        self.network.policy, self._shared, self._definition = policy, shared, []
        self.refresh()

    @property
    def is_one_call(self) -> bool:
        """Whether `iterate` can do all that comes between the rollout's start and its metrics."""
        is_plain = self._definition[-1] is no_preparation and not self._normalizes
        is_here = not (self.joint or self.buffer.place.is_gpu)
        return is_plain and is_here and self._fused is not None

    def iterate(self, envs: Any, observations: Any, finals: Any) -> None:
        """Collects from native envs and learns, in one call that needs no GIL."""
        buffer = self.buffer
        settings = buffer.gamma, buffer.gae_lambda, self.optimizer.native_settings, self._settings
        self._core().iterate(envs, observations, finals, *settings)
        buffer.mark_finished()

    def learn(self) -> dict[str, float]:
        """From the rollout in the buffer. Returns the algorithm's own metrics."""
        algorithm, buffer, joint = self.algorithm, self.buffer, self.joint
        buffer.finish()
        if joint or not (buffer.place.is_gpu and algorithm.is_capturable):
            buffer.check()
        is_idle = buffer.has_gaps and not buffer.valid.any()
        if is_idle and not joint:
            return {}
        measured = algorithm.before_descent()
        if joint:  # a graph would skip the meetings
            self._update_jointly(joint, is_idle)
        else:
            is_uneven = self._is_uneven if self._fused is None else self._has_gaps
            has_fixed_shape = algorithm.is_capturable and not is_uneven
            self.graphs.run("update", self._update, self._fused is not None, has_fixed_shape)
        buffer.normalizer.update_observations(buffer.core.add_observations)
        return measured

    def take_snapshot(self) -> None:
        """Call before a rollout. The fused engine reads the shared weights by itself."""
        if self._shared is not None and self._fused is None:
            with torch.no_grad():
                torch._foreach_copy_([*self.optimizer.parameters], [*self.optimizer.moved])

    def minibatches(self, batch_size: int | None) -> Iterator[Batch]:
        buffer, device = self.buffer, self.network.device
        size = batch_size and -(-batch_size // self._ranks.size)
        encode = not self.network.encoding.travels_raw(device.type)
        if buffer.state_size:
            batches = sequence_minibatches(buffer, size, encode)
        else:
            batches = buffer.minibatches(size, encode=encode)
        batches = (batch.to(device) for batch in batches)
        if not encode:
            batches = (x._replace(observations=x.observations.float()) for x in batches)
        return self.joint.in_step(batches) if self.joint else batches

    def standardize(self, advantages: Tensor) -> Tensor:
        standardize: Callable[[Tensor], Tensor] = (self.joint or losses).standardize
        if self.joint and torch.compiler.is_compiling():
            standardize = torch.compiler.disable(standardize)  # it meets the other ranks
        return standardize(advantages)

    def copy_first_rank(self) -> None:
        if self.joint:
            optimizer, statistics = self.optimizer, self.buffer.normalizer.arrays.values()
            moments = optimizer.first_moment, optimizer.second_moment, optimizer.steps
            weights = *optimizer.parameters, *self.network.policy.buffers()
            self._copy([*weights, *moments, *statistics])
            frozen = self.buffer.normalizer.frozen
            frozen.update(self._ranks.collect("copying what is frozen", frozen)[0])

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        copy_arrays(self.optimizer.state_dict(), state)

    def _take_settings(self, config: Any) -> None:
        algorithm, buffer = self.algorithm, self.buffer
        changes, self._config = steering.differences(self._config, config), config
        self._is_steered, buffer.gamma = _is_steered(config), config.gamma
        if not isinstance(config, EpisodicConfig):
            buffer.gae_lambda = config.gae_lambda
        self.optimizer.configure(config)
        if changes - steering.OUTSIDE_GRAPHS or not fusion.is_ours(algorithm):
            self.graphs.forget("update", config)
            try:
                if self._fused is not None:
                    self._settings = self._fused_settings()
            except Unfusable:
                self._definition = []

    def _fused_settings(self) -> Any:
        whole = self.algorithm.fused_update()
        self._plan = whole._replace(batch_size=-(-whole.batch_size // self._ranks.size))
        return self.buffer.place.backend.UpdateSettings(**self._plan._asdict())

    def _update(self) -> None:
        if self._fused is None:
            return self._update_by_autograd()
        if self._fused is not self.network.core:  # which has held the weights since the rollout
            self._fused.refresh()
        self._core().update(
            self.optimizer.native_settings, self._settings, self.buffer.valid_rows()
        )

    def _update_by_autograd(self) -> None:
        self.buffer.rewind()
        self.network.policy.train()
        if self.buffer.place.is_gpu:
            self.logbook.stopped = self._stopped
        try:
            self.algorithm.update()
        finally:
            self.logbook.stopped = None

    def _update_jointly(self, joint: JointMinibatch, is_idle: bool) -> None:
        joint.begin(is_idle)
        if joint.are_all(self._fused is not None):  # a hook on one rank is a reason for them all
            parts = self._core(), self._settings, self._plan, self.optimizer, self.buffer
            return joint.update_fused(*parts)
        if is_idle:  # it still needs a minibatch to keep step with
            self.buffer.valid[0, 0] = True
        self._update_by_autograd()
        if is_idle:
            self.buffer.valid[0, 0] = False
        if running := [*self.network.policy.buffers()]:  # such as a batch norm's means
            self._copy(running)

    def _copy(self, arrays: list[Any]) -> None:
        assert isinstance(self._ranks, Group)
        tensors = [to_tensor(array).detach() for array in arrays]
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors)
        with self._ranks.exchange(f"copying a network's arrays of shapes {shapes}"):
            for tensor in tensors:
                self._ranks.copy_first(tensor)

    def _core(self) -> Any:
        """The native learner. A buffer of whole episodes changes its storage with its size."""
        if self._bound[0] is not (storage := self.buffer.core):
            self._bound = storage, fusion.bind_learner(self._fused, self.buffer)
        return self._bound[1]

    def _bind_optimizer(self) -> None:
        parameters, device = dict(self.network.policy.named_parameters()), self.network.device
        for name, parameter in parameters.items():
            if parameter.dtype != torch.float32 or parameter.device != device:
                raise ValueError(
                    f"the policy's {name} must be float32 on {device}, "
                    f"not {parameter.dtype} on {parameter.device}"
                )
        if self.version:
            if [*map(id, parameters.values())] == [*map(id, self.optimizer.parameters)]:
                return
            self._say("the policy has new parameters, so the optimiser starts afresh", logging.INFO)
        self.optimizer = self.optimizer_class(parameters, self._config, self.buffer, self._shared)
        self.optimizer.join = self.joint.add_up if self.joint else None

    def _choose_engine(self) -> None:
        algorithm, network, engine = self.algorithm, self.network, self._config.engine
        acting = learning = reason = None
        try:
            if engine == "torch":
                raise Unfusable("engine='torch' was asked for")
            is_on_card, work = self.buffer.place.is_gpu, len(self.optimizer.gradient)
            if engine == "auto" and is_on_card and prefers_torch_on_card(self._config, work):
                raise Unfusable("at this width and precision, cuBLAS is faster")
            if is_on_card:
                fusion.require_tried_on_card(self._config, parts_of(network.policy).kinds())
            acting = network.fuse(slots := self.optimizer.slots())
            if is_on_card and self.joint:
                fusion.require_tried_on_card(self._config, {"distributed"})
            if network.compiles:
                raise Unfusable("compile=True was asked for")
            fusion.require_stock_update(algorithm)
            require_plain_gradients(network.policy)
            self._settings = self._fused_settings()
            learning = acting if algorithm.descends_actor else network.fuse(slots, with_actor=False)
            self._bound = self.buffer.core, fusion.bind_learner(learning, self.buffer)
        except Unfusable as obstacle:
            if engine == "fused":
                raise ValueError(f"the fused engine cannot be used: {obstacle}") from None
            learning, reason = None, str(obstacle)
        network.bind(acting)
        self._fused, self.unfused_because = learning, reason
        choice = (
            f"torch: {reason}{'; rollouts stay fused' if acting else ''}" if reason else "fused"
        )
        self._say(f"engine {choice}", logging.INFO)
