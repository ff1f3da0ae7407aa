"""Runs an agent's iterations by the fastest means that computes what its code says."""

import weakref
from typing import TYPE_CHECKING, Any

import torch

from pyacrl.rollout.actors import Actor, FusedActor, TorchActor
from pyacrl.rollout.collector import collect
from pyacrl.rollout.sources import NativeSource, Source
from pyacrl.training import fusion
from pyacrl.training.graphs import Graphs
from pyacrl.training.optimizer import Optimizer

if TYPE_CHECKING:
    from pyacrl.training.agent import Agent

# The methods that the fused update stands in for.
_DEFINITION = ("loss", "update", "forward", "minibatches")


class Engine:
    optimizer: Optimizer
    actor: Actor
    graphs: Graphs
    unfused_because: str | None = None

    def __init__(self, agent: "Agent[Any]", source: Source) -> None:
        # Weak, so that dropping an agent frees its memory at once.
        self._agent: Agent[Any] = weakref.proxy(agent)
        self.source = source
        self._fingerprint: list[Any] = []
        self.refresh()

    def refresh(self) -> None:
        """Chooses afresh if the module changed: users may add a hook or swap a layer at will."""
        agent = self._agent
        marks = fusion.fingerprint(agent.policy)
        marks += [
            getattr(method := getattr(agent, name), "__func__", method) for name in _DEFINITION
        ]
        if marks != self._fingerprint:
            self._bind_optimizer()
            self._choose()
            self.graphs = Graphs(agent)
            self._fingerprint = marks

    def ready_actor(self) -> Actor:
        self.refresh()
        self.actor.prepare()
        return self.actor

    def iterate(self, learning_rate: float, clip_range: float) -> None:
        """One rollout and one update. On a GPU this only queues them."""
        agent, schedule = self._agent, self.optimizer.schedule
        buffer = agent.buffer
        if buffer.place.is_gpu:  # assigning a number would copy it over and wait
            schedule[0].fill_(learning_rate)
            schedule[1].fill_(clip_range)
        else:
            schedule[0], schedule[1] = learning_rate, clip_range
        buffer.discard()
        is_native = isinstance(self.source, NativeSource)
        self.graphs.run("rollout", self._collect, isinstance(self.actor, FusedActor), is_native)
        buffer.finish()
        if not buffer.place.is_gpu:
            buffer.check()
        has_fixed_shape = agent.is_capturable and not self.source.has_gaps
        self.graphs.run("update", self._update, self.unfused_because is None, has_fixed_shape)
        if buffer.normalizes_observations:
            buffer.core.absorb_observations()

    def _collect(self) -> None:
        collect(self.actor, self.source, self._agent.buffer)

    def _update(self) -> None:
        agent = self._agent
        rows = agent.buffer.valid_rows()
        if rows is not None and len(rows) == 0:
            return
        if self.unfused_because is None:
            assert isinstance(self.actor, FusedActor)
            self.actor.mlp.update(self.optimizer.native_settings, rows, *self._fused_update)
        else:
            agent.buffer.rewind()
            agent.policy.train()
            agent.update()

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
        self.optimizer = Optimizer(parameters, agent.config, agent.buffer)

    def _choose(self) -> None:
        agent, config = self._agent, self._agent.config
        actor: Actor = TorchActor(agent.policy, agent.buffer, agent.device, config.precision)
        reason = None
        try:
            if config.engine == "torch":
                raise fusion.Unfusable("engine='torch' was asked for")
            actor = fusion.fuse(
                agent.policy, self.optimizer, agent.buffer, config.precision != "float32"
            )
            self._require_stock_update()
            fusion.require_plain_gradients(agent.policy)
            self._fused_update = agent.fused_update()
        except fusion.Unfusable as obstacle:
            if config.engine == "fused":
                raise ValueError(f"the fused engine cannot be used: {obstacle}") from None
            reason = str(obstacle)
        self.actor, self.unfused_because = actor, reason
        if reason is None:
            agent.say("engine fused")
        else:
            rollout = "; rollouts stay fused" if isinstance(actor, FusedActor) else ""
            agent.say(f"engine torch: {reason}{rollout}")

    def _require_stock_update(self) -> None:
        agent = self._agent
        algorithm = next(each for each in agent.__class__.__mro__ if "fused_update" in vars(each))
        for name in _DEFINITION:
            if getattr(getattr(agent, name), "__func__", None) is not getattr(algorithm, name):
                raise fusion.Unfusable(f"{name}() is overridden")
