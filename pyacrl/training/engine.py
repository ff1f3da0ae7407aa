"""Runs an agent's iterations by the fastest means that computes what its code says."""

import math
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from pyacrl import losses, machine, native
from pyacrl.envs.opening import env_name
from pyacrl.rollout.actors import Actor, FusedActor, RecurrentActor, TorchActor, travels_raw
from pyacrl.rollout.batch import Batch
from pyacrl.rollout.buffer import RolloutBuffer
from pyacrl.rollout.collector import collect
from pyacrl.rollout.cursor import EnvCursor
from pyacrl.rollout.sequences import is_padded, sequence_minibatches
from pyacrl.rollout.sources import NativeSource, Source, source_for
from pyacrl.training import fusion
from pyacrl.training.graphs import Graphs
from pyacrl.training.loop import Iteration, Loop
from pyacrl.training.optimizer import Optimizer

if TYPE_CHECKING:
    from pyacrl.training.agent import Agent

# The methods that the fused update stands in for.
DEFINITION = ("loss", "update", "forward", "minibatches", "standardize")


class Engine:
    """Rollouts of n_steps, one after another. Subclasses gather experience in other ways."""

    optimizer: Optimizer
    actor: Actor
    graphs: Graphs
    unfused_because: str | None = None
    streams_by_rank: list[dict[str, Any]] | None = None  # of a data-parallel job, to be saved

    def __init__(self, agent: "Agent[Any]", env_seed: int) -> None:
        # Weak, so that dropping an agent frees its memory at once.
        self._agent: Agent[Any] = weakref.proxy(agent)
        self.cursor = EnvCursor(self._open_source(), env_seed)
        self._fingerprint: list[Any] = []
        machine.reuse_freed_memory()
        self.refresh()

    @property
    def source(self) -> Source:
        return self.cursor.source

    def refresh(self) -> None:
        """Chooses afresh if the module changed: users may add a hook or swap a layer at will."""
        agent = self._agent
        marks = fusion.fingerprint(agent.policy)
        marks += [
            getattr(method := getattr(agent, name), "__func__", method) for name in DEFINITION
        ]
        if marks != self._fingerprint:
            with torch.inference_mode(False):
                self._bind_optimizer()
                self._choose()
            self.graphs = Graphs(agent)
            self._fingerprint = marks

    def ready_actor(self) -> Actor:
        self.refresh()
        self.actor.prepare()
        return self.actor

    def run(self, loop: Loop) -> None:
        while loop.progress.steps < loop.goal:
            loop.count(self.iterate(loop.progress.steps))
            if not loop.announce():
                break

    def iterate(self, steps_done: int) -> Iteration:
        """One rollout and one update."""
        agent, cursor, schedule = self._agent, self.cursor, self.optimizer.schedule
        buffer = agent.buffer
        if agent.envs.closed:
            raise RuntimeError("the agent's envs are closed")
        if not cursor.is_in_step:
            cursor.source.reset(cursor.seed)
            buffer.forget_episodes()
            cursor.seed = None
        cursor.is_in_step = False  # stays so if anything below fails
        learning_rate = agent.config.scheduled("learning_rate", steps_done)
        if buffer.place.is_gpu:  # assigning a number would copy it over and wait
            schedule[0].fill_(learning_rate)
            schedule[1].fill_(agent.scheduled_clip_range())
        else:
            schedule[0], schedule[1] = learning_rate, agent.scheduled_clip_range()
        try:
            steps, measured = self._collect_and_update()
            report = dict(zip(native.cpu().REPORT, buffer.arrays["report"].tolist(), strict=True))
            if report["fault"] != math.inf:
                buffer.check()
        except Exception as error:
            error.add_note(f"while training on {env_name(agent.envs)}")
            raise
        cursor.is_in_step = True
        return Iteration(steps, learning_rate, report, measured)

    def minibatches(self, batch_size: int | None) -> Iterator[Batch]:
        buffer, device = self._agent.buffer, self._agent.device
        encode = not travels_raw(buffer, device)
        if buffer.state_size:
            batches = sequence_minibatches(buffer, batch_size, encode)
        else:
            batches = buffer.minibatches(batch_size, encode=encode)
        moved = (batch.to(device) for batch in batches)
        return moved if encode else (x._replace(observations=x.observations.float()) for x in moved)

    def standardize(self, advantages: Tensor) -> Tensor:
        return losses.standardize(advantages)

    def close(self) -> None:
        """Closes any envs that the engine made for itself."""

    def _open_source(self) -> Source:
        return source_for(self._agent.envs, self._agent.buffer, not self._agent.config.action_masks)

    def _collect_and_update(self) -> tuple[int, dict[str, float]]:
        """The env steps taken and the algorithm's own metrics. A GPU only has the work queued."""
        agent = self._agent
        buffer = agent.buffer
        steps = self._fill_buffer()
        self._finish_rollout()
        if not (buffer.place.is_gpu and agent.is_capturable):
            buffer.check()
        rows = buffer.valid_rows()
        if rows is not None and len(rows) == 0:
            return steps, {}
        measured = agent.before_descent()
        is_fused = self.unfused_because is None
        self.graphs.run("update", self._update, is_fused, self._has_fixed_shape())
        if buffer.normalizes_observations:
            self._absorb_observations()
        return steps, measured

    def _has_fixed_shape(self) -> bool:
        agent = self._agent
        return agent.is_capturable and not (self.source.has_gaps or is_padded(agent.buffer))

    def _fill_buffer(self) -> int:
        return self._collect(self.actor, self._agent.buffer)

    def _collect(self, actor: Actor, buffer: RolloutBuffer) -> int:
        source = self.source
        buffer.discard()
        is_fused, is_native = isinstance(actor, FusedActor), isinstance(source, NativeSource)
        self.graphs.run("rollout", lambda: collect(actor, source, buffer), is_fused, is_native)
        return buffer.n_steps * buffer.num_envs

    def _finish_rollout(self) -> None:
        self._agent.buffer.finish()

    def _absorb_observations(self) -> None:
        self._agent.buffer.absorb_observations()

    def _update(self) -> None:
        agent, learner = self._agent, self._learner
        if learner is None:
            agent.buffer.rewind()
            agent.policy.train()
            agent.update()
            return
        if learner is not self._last_to_act():
            learner.prepare()
        rows = agent.buffer.valid_rows()
        self._native_learner.update(self.optimizer.native_settings, self._fused_update, rows)

    def _last_to_act(self) -> Actor:
        """It alone holds the current weights in the kernels' layout."""
        return self.actor

    def _bind_optimizer(self) -> None:
        agent = self._agent
        parameters = list(agent.policy.parameters())
        if not any(parameter.requires_grad for parameter in parameters) and not self._fingerprint:
            raise ValueError("the policy has no parameters to train")
        for name, parameter in agent.policy.named_parameters():
            if parameter.dtype != torch.float32 or parameter.device != agent.device:
                raise ValueError(
                    f"the policy's {name} must be float32 on {agent.device}, "
                    f"not {parameter.dtype} on {parameter.device}"
                )
        if self._fingerprint:
            if list(map(id, parameters)) == list(map(id, self.optimizer.parameters)):
                return
            agent.say("the policy has new parameters, so the optimiser starts afresh")
        self.optimizer = self._new_optimizer(parameters)

    def _new_optimizer(self, parameters: list[nn.Parameter]) -> Optimizer:
        return Optimizer(parameters, self._agent.config, self._agent.buffer)

    def _choose(self) -> None:
        self._bind_networks()
        if self.unfused_because is None:
            self._agent.say("engine fused")
        else:
            rollout = "; rollouts stay fused" if isinstance(self.actor, FusedActor) else ""
            self._agent.say(f"engine torch: {self.unfused_because}{rollout}")

    def _bind_networks(self) -> None:
        agent = self._agent
        actor: Actor = self._torch_actor(agent.buffer)
        learner = reason = None
        try:
            if agent.config.engine == "torch":
                raise fusion.Unfusable("engine='torch' was asked for")
            if agent.config.engine == "auto" and agent.buffer.place.is_gpu:
                raise fusion.Unfusable("the fused GPU kernels are experimental: see engine='fused'")
            actor = fused = self._fuse(agent.buffer)
            self._require_stock_update()
            fusion.require_plain_gradients(agent.policy)
            self._fused_update = agent.buffer.place.backend.UpdateSettings(
                **agent.fused_update()._asdict()
            )
            trained = fused if agent.descends_actor else self._fuse(agent.buffer, with_actor=False)
            self._native_learner = fusion.bind_learner(trained, agent.buffer)
            learner = trained
        except fusion.Unfusable as obstacle:
            if agent.config.engine == "fused":
                raise ValueError(f"the fused engine cannot be used: {obstacle}") from None
            reason = str(obstacle)
        self.actor, self._learner, self.unfused_because = actor, learner, reason

    def _torch_actor(self, buffer: RolloutBuffer) -> TorchActor:
        agent, config = self._agent, self._agent.config
        kind = RecurrentActor if buffer.state_size else TorchActor
        return kind(agent.policy, buffer, agent.device, config.precision, config.has_critic)

    def _fuse(self, buffer: RolloutBuffer, with_actor: bool = True) -> FusedActor:
        policy, config = self._agent.policy, self._agent.config
        tf32 = config.precision != "float32"
        return fusion.fuse(policy, self.optimizer, buffer, tf32, with_actor, config.has_critic)

    def _require_stock_update(self) -> None:
        agent = self._agent
        algorithm = next(each for each in agent.__class__.__mro__ if "fused_update" in vars(each))
        for name in DEFINITION:
            if getattr(getattr(agent, name), "__func__", None) is not getattr(algorithm, name):
                raise fusion.Unfusable(f"{name}() is overridden")
