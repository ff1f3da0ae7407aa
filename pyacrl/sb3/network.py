"""SB3's policy as a Network: fused, or else through its layers, or else through its own methods."""

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import BernoulliDistribution
from torch import Tensor, nn

from pyacrl.arrays import BOOL, Array
from pyacrl.config import PPOConfig
from pyacrl.envs.compiled.views import observation_reader
from pyacrl.networks import fused
from pyacrl.networks.fused import Unfusable
from pyacrl.networks.network import Network
from pyacrl.networks.protocol import Outputs
from pyacrl.rollout.batch import Batch
from pyacrl.rollout.buffer import RolloutBuffer
from pyacrl.sb3.buffer import each_array
from pyacrl.sb3.policies import has_plain_convolutions, require_flat_inputs, require_stock_methods
from pyacrl.sb3.stock import inspect_class, obstacle
from pyacrl.spaces import Layout, action_layout, observation_layout

CONFIG = PPOConfig()  # for the engine and its precision; all else is the model's to say
UNSTORED = Layout((1,), BOOL)  # observations that stay in SB3's buffer alone


class Evaluated(NamedTuple):
    """What a policy's own `evaluate_actions` gave, as a loss asks for it."""

    log_probs: Tensor
    entropies: Tensor | None

    def log_prob(self, _: Tensor) -> Tensor:
        return self.log_probs

    def entropy(self) -> Tensor:
        return -self.log_probs if self.entropies is None else self.entropies


class PolicyNetwork(Network):
    """It takes observations as SB3 holds them. Only the fused engine needs them in `storage`."""

    policy: Any

    def __init__(self, model: Any, steps: int, envs: int, threads: int, is_exact: bool) -> None:
        """`is_exact` envs give their space's own dtypes. SB3 casts any other to float32."""
        policy, observed = model.policy, model.observation_space
        self.own_methods = obstacle(require_stock_methods, policy)  # why they are called
        self._unfused = self.own_methods or obstacle(require_flat_inputs, model)
        layout = UNSTORED
        if not self._unfused:
            layout = observation_layout(observed if is_exact else _as_floats(observed))
            self.is_exact = layout == observation_layout(observed)  # native envs can write there
            self.read = observation_reader(observed)
        actions = action_layout(model.action_space)
        is_masked = hasattr(model.rollout_buffer, "action_masks")
        self.storage = RolloutBuffer(
            steps, envs, layout, actions, action_masks=is_masked, seed=0, threads=threads
        )
        encoding = self.storage.normalizer.encoding
        super().__init__(policy, encoding, actions, torch.device("cpu"), CONFIG)
        self._marks = self._measure()
        self._convolves = has_plain_convolutions(policy)
        self.has_bits = isinstance(self._marks[0], BernoulliDistribution)
        self.twins: list[tuple[Tensor, Tensor]] = []  # arrays of a bit's logit, and their copies
        self.held_still: list[Array] = []  # the gradients of the zero logits

    def has_changed(self) -> bool:
        return super().has_changed() or self._measure() != self._marks

    def fuse(self, slots: fused.Slots, with_actor: bool = True) -> Any:
        if self._unfused:
            raise Unfusable(self._unfused)
        policy, head, slots = self.policy, self.policy.action_net, dict(slots)
        if self.has_bits and type(head) is nn.Linear and head.bias is not None:
            head = self._pair(head, slots)
        actor = nn.Sequential(*policy.mlp_extractor.policy_net, head)
        critic = nn.Sequential(*policy.mlp_extractor.value_net, policy.value_net)
        parts = fused.Parts(nn.Sequential(), actor, critic, getattr(policy, "log_std", None))
        core, unused = fused.fuse(parts, slots, self.encoding, self.actions, self._threads)
        if unused:
            raise Unfusable("the policy has parameters of its own")
        return core

    def prepare(self) -> None:
        for own, twin in self.twins:
            twin.copy_(own)
        if self.core is not None:
            self.core.refresh()

    def stored(self, observations: Any, count: int) -> Array:
        return self.encoding.layout.stored(observations, (count,))

    def choose(self, t: int, observations: Any, masks: Array | None) -> None:
        """Fills row t of the storage. A fused network takes observations as they are stored."""
        storage = self.storage
        if storage.is_masked:
            row = storage.action_masks[t]
            row[:] = True if masks is None else masks.reshape(row.shape)
            allow_something(row, self.actions)
        if self.core is not None:
            storage.core.write(t, observations)
            storage.core.act(self.core, t)
        else:
            with torch.no_grad():
                self._sample(t, *self._through_layers(observations))
        storage.core.audit(t, False)  # no env is sent the answer to a NaN
        storage.check()

    def evaluate(self, batch: Batch) -> tuple[Any, Tensor]:
        """The distribution and the values, by autograd."""
        if not self.own_methods:
            outputs = self._through_layers(batch.observations)[0]
            return outputs.distribution(self.actions, batch.action_masks), outputs.values
        actions = batch.actions
        if self.actions.shape or not self.actions.choices:
            actions = actions.float().reshape(len(actions), -1)
        masks = {} if batch.action_masks is None else {"action_masks": batch.action_masks}
        observations = each_array(torch.as_tensor, batch.observations)
        values, *terms = self.policy.evaluate_actions(observations, actions, **masks)
        return Evaluated(*terms), values.flatten()

    def _through_layers(self, observations: Any) -> tuple[Outputs, Tensor]:
        """SB3's `forward` up to its distribution. Also gives the actor's last hidden layer."""
        policy, tensors = self.policy, each_array(self._tensor, observations)
        features, bodies = policy.extract_features(tensors), policy.mlp_extractor
        if policy.share_features_extractor:
            acting, valuing = bodies(features)
        else:
            acting, valuing = bodies.forward_actor(features[0]), bodies.forward_critic(features[1])
        values, actions = policy.value_net(valuing).flatten(), policy.action_net(acting)
        log_stds = None if self.actions.choices else policy.log_std
        if self.has_bits:
            actions = torch.stack([torch.zeros_like(actions), actions], -1).flatten(1)
        elif getattr(policy, "use_sde", False):
            noise = policy.action_dist
            inputs = acting if noise.learn_features else acting.detach()
            variances = inputs.square() @ noise.get_std(log_stds).square() + noise.epsilon
            log_stds = 0.5 * variances.log()
        return Outputs(actions, log_stds, values), acting

    def _tensor(self, array: Array) -> Tensor:
        tensor = torch.as_tensor(array)
        is_quicker = self._convolves and tensor.ndim == 4
        return tensor.contiguous(memory_format=torch.channels_last) if is_quicker else tensor

    def _sample(self, t: int, outputs: Outputs, hidden: Tensor) -> None:
        storage, (means, log_stds, values, _) = self.storage, outputs
        storage.values[t] = values.numpy()
        if getattr(self.policy, "use_sde", False):
            actions = means + self.policy.action_dist.get_noise(hidden)
            storage.actions[t] = actions.numpy().reshape(storage.actions.shape[1:])
            storage.log_probs[t] = (
                outputs.distribution(self.actions, None).log_prob(actions).numpy()
            )
        else:
            spreads = None if log_stds is None else self.placed(log_stds.expand_as(means))
            storage.core.sample(t, self.placed(means), spreads)

    def _pair(self, head: nn.Module, slots: dict[Tensor, fused.Slot]) -> nn.Module:
        """The kernels take two logits for a bit, so its one becomes the second of 0 and itself."""
        paired = nn.Linear(1, 1, device="meta")  # which draws no random numbers
        for name, own in head.named_parameters():
            slot: Any = {key: x for key, x in slots.pop(own).items() if x is not None}
            doubled = {key: own.new_zeros(2 * len(own), *own.shape[1:]) for key in slot}
            self.twins += [(slot[key], each[1::2]) for key, each in doubled.items()]
            self.held_still += [x[::2].numpy() for key, x in doubled.items() if key == "gradient"]
            setattr(paired, name, pair := nn.Parameter(doubled["value"]))
            slots[pair] = fused.slot(*doubled.values())
        return paired

    def _measure(self) -> tuple[Any, ...]:
        distribution = vars(self.policy).get("action_dist")
        kinds: list[type] = [type(self.policy), type(distribution)]
        return distribution, torch.is_autocast_enabled("cpu"), *map(inspect_class, kinds)


def allow_something(masks: Array, layout: Layout, taken: Array | None = None) -> None:
    """Where none is allowed, sb3-contrib draws any choice and learns nothing from it.

    So does a mask that allows one alone: a random one, or else the one that was `taken`.
    """
    spans = layout.spans or ((0, layout.choices),)
    has_choice = np.logical_or.reduceat(masks, [begin for begin, _ in spans], axis=1)
    for row, k in () if has_choice.all() else np.argwhere(~has_choice).tolist():
        begin, end = spans[k]
        choice = torch.randint(end - begin, ()) if taken is None else taken[row, k]
        masks[row, begin + int(choice)] = True


def _as_floats(space: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _as_floats(each)) for key, each in space.items()])
    is_plain = isinstance(space, spaces.Box | spaces.MultiBinary)
    return spaces.Box(-np.inf, np.inf, space.shape, np.float32) if is_plain else space
