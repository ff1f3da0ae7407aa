"""Runs a policy module: fused where that computes the same thing, and otherwise by autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pyacrl.arrays import BOOL, FLOAT32, Array, require_fit, to_tensor
from pyacrl.config import Config
from pyacrl.networks import fused
from pyacrl.networks.compiling import compiled
from pyacrl.networks.encoding import Encoding, encode
from pyacrl.networks.protocol import Outputs, run_policy
from pyacrl.networks.watch import ModuleWatch
from pyacrl.spaces import Layout

Memory = tuple[Array, Array]  # each env's recurrent state, and whether its episode starts now


class Network:
    """Observations come as a buffer stores them, and results go to the same place."""

    def __init__(
        self,
        policy: nn.Module,
        encoding: Encoding,
        actions: Layout,
        device: torch.device,
        config: Config,
        threads: int | None = None,
    ) -> None:
        self._threads = threads or encoding.threads
        self.policy, self.encoding, self.actions, self.device = policy, encoding, actions, device
        self.state_size: int = getattr(policy, "recurrent_state_size", 0)
        self.critic_only: tuple[str, ...] = getattr(policy, "critic_only", ())
        self.core: Any = None  # the native network, if it acts fused
        self._precision, self._has_critic = config.precision, config.has_critic
        self._travels_raw = encoding.travels_raw(device.type)
        self._watch: ModuleWatch | None = None
        self.compiles: bool = getattr(config, "compile", False)
        self._run = compiled(run_policy) if self.compiles else run_policy

    def has_changed(self) -> bool:
        """Since `bind`: users may add a hook or swap a layer at will."""
        return self._watch is None or self._watch.has_changed()

    def bind(self, core: Any) -> None:
        """Takes the module as it is now, to act through `core`, or without one by autograd."""
        self.core, self._watch = core, ModuleWatch(self.policy)

    def fuse(self, slots: fused.Slots, with_actor: bool = True) -> Any:
        """A native network on these arrays. Raises Unfusable if there is none."""
        parts, tf32 = fused.parts_of(self.policy), self._precision != "float32"
        if str(self.device) != self.encoding.place.name:
            raise fused.Unfusable(f"it has no kernels for {self.device}")
        if self.state_size != sum(each.state_size for tower in parts.memories for each in tower):  # type: ignore[misc]
            raise fused.Unfusable("its state is not that of its memories")
        settings = self.encoding, self.actions, self._threads, tf32, with_actor, self._has_critic
        return fused.fuse(parts, slots, *settings)[0]

    def prepare(self) -> None:
        """Call before acting, whenever the weights may have been touched."""
        if self.core is None:
            self.policy.eval()
        else:
            self.core.refresh()

    def forward(self, features: Tensor, memory: tuple[Tensor, Tensor] | None = None) -> Outputs:
        """By autograd, on encoded observations."""
        return self._call(self._run, features, memory)

    def act(
        self, observations: Array, memory: Memory | None = None, is_rollout: bool = True
    ) -> Outputs:
        """`forward` with no gradient. Batches of ever new sizes are not worth compiling for."""
        features = observations if self._travels_raw else self.encoding(observations)
        features = torch.as_tensor(features, device=self.device).float()
        return self._infer(self._run if is_rollout else run_policy, features, memory)

    def outputs(self, observations: Array, memory: Memory | None = None) -> tuple[Array, ...]:
        """Any logits and means as one array, any log standard deviations, and any state."""
        if self.core is not None:
            place, count = self.encoding.place, len(observations)
            actions, state = place.empty((count, self.actions.width), FLOAT32), None
            if memory is None:
                self.core.forward(observations, actions, None, None)
            else:
                state = place.empty((count, self.state_size), FLOAT32)
                self.core.forward(observations, actions, None, None, *self._recall(memory), state)
            mlp: Any = self.policy.heads if self.state_size else self.policy
            if mlp.action_scale is None:
                return actions, mlp.log_std, state
            return actions, mlp.log_std + mlp.action_scale.log(), state
        encoding = self.encoding
        mean, scale = (x if x is None else to_tensor(x) for x in (encoding.mean, encoding.scale))
        stored = torch.asarray(observations, copy=True, device=observations.device)
        features = encode(stored, encoding.layout, mean, scale).to(self.device)
        actions, log_stds, _, state = self._infer(run_policy, features, memory)
        return actions, log_stds, state

    def values(
        self, observations: Array, out: Array, needed: Array = None, memory: Memory | None = None
    ) -> None:
        """Rows that are not `needed` may be left as they are."""
        if self.core is None:
            out[:] = self.placed(self.act(observations, memory, is_rollout=False).values)
        else:
            self.core.forward(observations, None, out, needed, *self._recall(memory))

    def placed(self, tensor: Tensor) -> Array:
        return self.encoding.place.cast(tensor, FLOAT32, "the policy's output")

    def state_dict(self) -> dict[str, Any]:
        return dict(self.policy.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        def weights(each: dict[str, Any]) -> dict[str, Any]:
            """The default networks take on the scalings that they are given."""
            own = ("action_offset", "action_scale", "code_scale")
            return {k: v for k, v in each.items() if torch.is_tensor(v) and not k.endswith(own)}

        require_fit(weights(self.policy.state_dict()), weights(state))
        self.policy.load_state_dict(state)

    def _recall(self, memory: Memory | None) -> tuple[Array, ...]:
        if memory is None:
            return ()
        place = self.encoding.place
        return place.cast(memory[0], FLOAT32, "the state"), place.cast(memory[1], BOOL, "starts")

    def _call(self, run: Callable[..., Outputs], features: Tensor, memory: Any) -> Outputs:
        return run(self.policy, features, self.actions, self._precision, self._has_critic, memory)

    def _infer(
        self, run: Callable[..., Outputs], features: Tensor, memory: Memory | None
    ) -> Outputs:
        if memory is not None:
            state, starts = (torch.as_tensor(each, device=self.device) for each in memory)
            memory = state, starts.unsqueeze(0)
        with torch.no_grad():
            return self._call(run, features, memory)
