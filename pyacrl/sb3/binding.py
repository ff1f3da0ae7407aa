"""Binds the fused engine to SB3's own policy and optimiser, where it computes what they would."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers, distributions, policies, torch_layers
from stable_baselines3.common.preprocessing import is_image_space
from torch import Tensor, nn
from torch.optim import optimizer as optimizer_internals

from pyacrl.networks import fused
from pyacrl.rollout.buffer import RolloutBuffer
from pyacrl.sb3 import buffer
from pyacrl.sb3.stock import require_stock
from pyacrl.training import fusion
from pyacrl.training.fusion import Unfusable

# The state that is the first and the second moment, and the options that must be off.
_MOMENTS: dict[type, tuple[str | None, str]] = {
    torch.optim.Adam: ("exp_avg", "exp_avg_sq"),
    torch.optim.RMSprop: (None, "square_avg"),
}
_OPTIONS = ("weight_decay", "amsgrad", "momentum", "centered", "maximize", "differentiable")


def require_plain_buffer(rollout_buffer: Any) -> None:
    require_stock("the rollout buffer", rollout_buffer, buffers.RolloutBuffer, buffer.RolloutBuffer)


def make_storage(model: Any, shape: tuple[int, int], threads: int) -> RolloutBuffer:
    """Native storage for that many steps and envs. Observations are float32, as SB3 casts them."""
    observed, acted = model.observation_space, model.action_space
    if isinstance(observed, spaces.Box | spaces.MultiBinary):
        observed = spaces.Box(-np.inf, np.inf, observed.shape, np.float32)
    if any(isinstance(space, spaces.Discrete) and space.start for space in (observed, acted)):
        raise Unfusable("a Discrete space does not start at 0")
    try:
        return RolloutBuffer(*shape, observed, acted, seed=0, threads=threads)
    except (TypeError, ValueError) as error:
        raise Unfusable(str(error)) from None


def bind_network(policy: Any, storage: RolloutBuffer, trained: Any = None) -> Any:
    """The native network of a plain policy. `trained` has each parameter's gradient and moments."""
    bodies = policy.mlp_extractor.policy_net, policy.mlp_extractor.value_net
    if any(type(body) is not nn.Sequential for body in bodies):
        raise Unfusable("its hidden layers are not in a Sequential")
    parts = fused.Parts(
        nn.Sequential(),
        nn.Sequential(*bodies[0], policy.action_net),
        nn.Sequential(*bodies[1], policy.value_net),
        getattr(policy, "log_std", None),
    )
    slots = {p: fused.slot(p, *(trained[p] if trained else ())) for p in policy.parameters()}
    encoding = storage.normalizer.encoding
    network, unused = fused.fuse(parts, slots, encoding, storage.action_layout, encoding.threads)
    if unused:
        raise Unfusable("the policy has parameters of its own")
    return network


class Learner:
    """Takes fused steps in place on the policy, its gradients and its torch optimiser's state."""

    def __init__(self, policy: Any, storage: RolloutBuffer) -> None:
        self._optimizer = optimizer = policy.optimizer
        self._parameters = parameters = list(policy.parameters())
        fused.require_plain_gradients(policy)
        _require_plain_optimizer(optimizer, parameters)

        sizes = [parameter.numel() for parameter in parameters]
        self._gradient = torch.zeros(sum(sizes), dtype=torch.float32)
        parts = zip(self._gradient.split(sizes), parameters, strict=True)
        self._gradients = [part.view(parameter.shape) for part, parameter in parts]
        first, second = _MOMENTS[type(optimizer)]
        self._is_adam = first is not None
        views = {}
        for parameter, gradient in zip(parameters, self._gradients, strict=True):
            if not (state := optimizer.state[parameter]):  # torch makes it at the first step
                state["step"] = torch.zeros((), dtype=torch.float32)
                state |= {name: torch.zeros_like(parameter) for name in (first, second) if name}
            views[parameter] = gradient, state[first or second], state[second]
        self._counts = [optimizer.state[parameter]["step"].numpy() for parameter in parameters]
        self._steps, self._schedule = np.zeros(1), np.zeros(2)
        self._network = bind_network(policy, storage, views)
        self._backend = storage.place.backend
        self.core = fusion.bind_learner(self._network, storage)

    def begin(self, max_grad_norm: float, clip_range: float) -> Any:
        """The optimiser's settings as they are now, for `core.update`."""
        group = self._optimizer.param_groups[0]
        self._steps[0] = self._counts[0]
        self._schedule[:] = float(group["lr"]), clip_range
        beta1, beta2 = group["betas"] if self._is_adam else (0.0, group["alpha"])
        self._network.refresh()
        return self._backend.OptimizerSettings(
            adam=self._is_adam,
            beta1=float(beta1),
            beta2=float(beta2),
            eps=float(group["eps"]),
            max_grad_norm=float(max_grad_norm),
            steps=self._steps,
            schedule=self._schedule,
        )

    def end(self, max_grad_norm: float) -> None:
        """Leaves what torch would: the step counts, and the last gradient after clipping."""
        for count in self._counts:
            count[...] = self._steps[0]
        gradient = self._gradient.numpy()
        gradient *= min(max_grad_norm / (math.sqrt(np.square(gradient).sum()) + 1e-6), 1.0)
        for parameter, view in zip(self._parameters, self._gradients, strict=True):
            parameter.grad = view


def learner_marks(policy: Any) -> list[Any]:
    """Changes whenever the optimiser is no longer the one that a Learner was bound to."""
    optimizer = policy.optimizer
    marks = [optimizer, _has_hooks(optimizer)]
    for group in optimizer.param_groups:
        marks += (*map(group.get, _OPTIONS), *map(id, group["params"]))
    for state in optimizer.state.values():
        marks += (value.data_ptr() for value in state.values() if isinstance(value, Tensor))
    return marks


def _has_hooks(optimizer: Any) -> bool:
    return bool(
        "step" in vars(optimizer)
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or optimizer_internals._global_optimizer_pre_hooks
        or optimizer_internals._global_optimizer_post_hooks
    )


def _require_plain_optimizer(optimizer: Any, parameters: list[nn.Parameter]) -> None:
    if type(optimizer) not in _MOMENTS:
        raise Unfusable(f"the optimiser is a {type(optimizer).__name__}")
    if _has_hooks(optimizer):
        raise Unfusable("the optimiser has a hook or a replaced step")
    group, *others = optimizer.param_groups
    if others or sorted(map(id, group["params"])) != sorted(map(id, parameters)):
        raise Unfusable("the optimiser does not hold all the parameters in one group")
    for option in _OPTIONS:
        if group.get(option):
            raise Unfusable(f"the optimiser uses {option}")
    if len({float(optimizer.state.get(p, {}).get("step", 0)) for p in parameters}) > 1:
        raise Unfusable("the parameters have taken different numbers of steps")


def require_plain_policy(policy: Any) -> None:
    require_stock("the policy", policy, policies.ActorCriticPolicy)
    if policy.device.type != "cpu":
        raise Unfusable(f"the model is on {policy.device}; pass device='cpu'")
    if policy.use_sde or policy.squash_output:
        raise Unfusable("it uses gSDE")
    kinds = distributions.CategoricalDistribution, distributions.DiagGaussianDistribution
    require_stock("the action distribution", policy.action_dist, *kinds)
    require_stock("the MLP extractor", policy.mlp_extractor, torch_layers.MlpExtractor)
    for prefix in ("", "pi_", "vf_"):
        extractor = getattr(policy, f"{prefix}features_extractor")
        require_stock("the features extractor", extractor, torch_layers.FlattenExtractor)
        require_stock("the features extractor's layer", extractor.flatten, nn.Flatten)
    if policy.normalize_images and is_image_space(policy.observation_space):
        raise Unfusable("the observations are images")
    if torch.is_autocast_enabled("cpu"):
        raise Unfusable("autocast is on")
    fused.require_plain_modules(policy)
    for name, parameter in policy.named_parameters():
        if parameter.dtype != torch.float32 or not parameter.is_cpu:
            raise Unfusable(f"{name} is {parameter.dtype} on {parameter.device}")
