"""Runs SB3's own policy on the fused engine, where that computes what the policy would."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers, distributions, policies, torch_layers
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from pyacrl.arrays import Array
from pyacrl.networks import fused
from pyacrl.networks.fused import Unfusable
from pyacrl.rollout.buffer import RolloutBuffer
from pyacrl.sb3 import buffer
from pyacrl.sb3.stock import contrib, require_stock, stock_base
from pyacrl.spaces import Layout, action_layout, observation_layout, observation_parts

_DISTRIBUTIONS = (
    *(distributions.CategoricalDistribution, distributions.MultiCategoricalDistribution),
    *(distributions.BernoulliDistribution, distributions.DiagGaussianDistribution),
)
_MASKED = [f"Maskable{x}Distribution" for x in ("Categorical", "MultiCategorical", "Bernoulli")]


def plain_policies() -> list[type]:
    names = "MaskableActorCriticPolicy", "MaskableMultiInputActorCriticPolicy"
    own = policies.ActorCriticPolicy, policies.MultiInputActorCriticPolicy
    return [*own, *contrib("policies", *names)]


def require_plain_buffer(rollout_buffer: Any) -> None:
    kinds = buffers.RolloutBuffer, buffers.DictRolloutBuffer, buffer.RolloutBuffer
    masked = contrib("buffers", "MaskableRolloutBuffer", "MaskableDictRolloutBuffer")
    require_stock("the rollout buffer", rollout_buffer, *kinds, *masked)


class PolicyNetwork:
    """A plain policy's native network, with storage for a rollout of its buffer's size."""

    def __init__(self, model: Any, rollout_buffer: Any, threads: int, is_exact: bool) -> None:
        """`is_exact` envs give their space's own dtypes. SB3 casts any other to float32."""
        self.policy = policy = model.policy
        _require_plain_policy(policy)
        observed, acted = model.observation_space, model.action_space
        try:
            leaves = [*(part.space for part in observation_parts(observed)), acted]
            if any(np.any(getattr(space, "start", 0)) for space in leaves):
                raise Unfusable("a discrete space does not start at 0")
            self.storage = RolloutBuffer(
                *(rollout_buffer.buffer_size, rollout_buffer.n_envs),
                *(observation_layout(observed if is_exact else _as_floats(observed)),),
                action_layout(acted),
                action_masks=hasattr(rollout_buffer, "action_masks"),
                seed=0,
                threads=threads,
            )
        except (TypeError, ValueError) as error:
            raise Unfusable(str(error)) from None
        # The kernels take two logits for a bit, so its one becomes the second of a 0 and itself.
        self.pairs: dict[nn.Parameter, nn.Parameter] = {}
        self._head = head = policy.action_net
        if type(policy.action_dist) is distributions.BernoulliDistribution and (
            type(head) is nn.Linear and head.bias is not None
        ):
            self._head = nn.Linear(1, 1, device="meta")  # which draws no random numbers
            for name, own in head.named_parameters():
                self.pairs[own] = nn.Parameter(own.new_zeros(2 * len(own), *own.shape[1:]))
                setattr(self._head, name, self.pairs[own])
        self.core = self.fuse(dict.fromkeys(policy.parameters(), ()))

    def fuse(self, trained: dict[Any, Any]) -> Any:
        """`trained` has any gradient and moments of each parameter."""
        policy, encoding = self.policy, self.storage.normalizer.encoding
        bodies = policy.mlp_extractor.policy_net, policy.mlp_extractor.value_net
        if any(type(body) is not nn.Sequential for body in bodies):
            raise Unfusable("its hidden layers are not in a Sequential")
        actor, critic = nn.Sequential(*bodies[0], self._head), (*bodies[1], policy.value_net)
        log_std = getattr(policy, "log_std", None)
        parts = fused.Parts(nn.Sequential(), actor, nn.Sequential(*critic), log_std)
        held = ((self.pairs.get(own, own), arrays) for own, arrays in trained.items())
        slots = {parameter: fused.slot(parameter, *arrays) for parameter, arrays in held}
        core, unused = fused.fuse(
            parts, slots, encoding, self.storage.action_layout, encoding.threads
        )
        if unused:
            raise Unfusable("the policy has parameters of its own")
        return core

    def refresh(self) -> None:
        for own, pair in self.pairs.items():
            pair.data[1::2] = own.data
        self.core.refresh()

    def stored(self, observations: Any, count: int) -> Array:
        return self.storage.observation_layout.stored(observations, (count,))

    def act(self, t: int, observations: Array, masks: Array | None) -> None:
        """Fills row t of the storage from observations as it stores them."""
        storage = self.storage
        storage.core.write(t, observations)
        if storage.is_masked:
            storage.action_masks[t] = (
                True if masks is None else masks.reshape(len(observations), -1)
            )
            allow_something(storage.action_masks[t], storage.action_layout)
        storage.core.act(self.core, t)
        storage.core.audit(t, False)  # no env is sent the answer to a NaN
        storage.check()

    def values(self, observations: Any, count: int) -> Array:
        values = np.empty((count, 1), np.float32)
        self.core.forward(self.stored(observations, count), None, values, None)
        return values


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


def _require_plain_policy(policy: Any) -> None:
    require_stock("the policy", policy, *stock_base(type(policy), plain_policies()))
    if policy.device.type != "cpu":
        raise Unfusable(f"the model is on {policy.device}; pass device='cpu'")
    if getattr(policy, "use_sde", False) or policy.squash_output:
        raise Unfusable("it uses gSDE")
    masked = contrib("distributions", *_MASKED)
    require_stock("the action distribution", policy.action_dist, *_DISTRIBUTIONS, *masked)
    require_stock("the MLP extractor", policy.mlp_extractor, torch_layers.MlpExtractor)
    space = policy.observation_space
    parts = dict(space.spaces) if isinstance(space, spaces.Dict) else {None: space}
    if policy.normalize_images and any(map(is_image_space, parts.values())):
        raise Unfusable("the observations are images")
    for prefix in ("", "pi_", "vf_"):
        extractor = getattr(policy, f"{prefix}features_extractor")
        kind = torch_layers.FlattenExtractor if None in parts else torch_layers.CombinedExtractor
        require_stock("the features extractor", extractor, kind)
        layers = {None: extractor.flatten} if None in parts else extractor.extractors
        if [*layers] != [*parts]:
            raise Unfusable("the features extractor has other keys than the observations")
        for layer in layers.values():
            require_stock("the features extractor's layer", layer, nn.Flatten)
    if torch.is_autocast_enabled("cpu"):
        raise Unfusable("autocast is on")
    fused.require_plain_modules(policy)
    for name, parameter in policy.named_parameters():
        if parameter.dtype != torch.float32 or not parameter.is_cpu:
            raise Unfusable(f"{name} is {parameter.dtype} on {parameter.device}")
