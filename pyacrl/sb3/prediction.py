"""Greedy actions from the fused engine. An evaluation would else take longer than the training."""

import threading
from typing import Any

import numpy as np
from gymnasium import spaces

from pyacrl.arrays import Array
from pyacrl.networks import fused
from pyacrl.sb3.network import PolicyNetwork
from pyacrl.sb3.policies import require_plain_weights
from pyacrl.spaces import likeliest


class Predictor:
    """It has a network of its own, so that another thread may predict while the model trains."""

    def __init__(self) -> None:
        self._network: PolicyNetwork | None = None
        self._lock = threading.Lock()

    def __call__(self, model: Any, observation: Any, masks: Any) -> Array | None:
        """None leaves it to SB3's own code, which also says what is wrong with bad input."""
        with self._lock:
            try:
                network = self._bind(model)
                return None if network.core is None else _greedy(network, observation, masks)
            except (fused.Unfusable, LookupError, TypeError, ValueError, AttributeError):
                return None

    def _bind(self, model: Any) -> PolicyNetwork:
        network, policy = self._network, model.policy
        if (
            network is None
            or network.policy is not policy
            or (network.core and network.has_changed())
        ):
            require_plain_weights(policy)
            self._network = network = PolicyNetwork(model, 1, 1, 1, is_exact=False)
            network.bind(None)  # which stands if there is no fusing it
            network.bind(network.fuse({each: fused.slot(each) for each in policy.parameters()}))
        return network


def _greedy(network: PolicyNetwork, observation: Any, masks: Any) -> Array | None:
    policy, layout, space = network.policy, network.encoding.layout, network.policy.action_space
    is_batch, first = policy.is_vectorized_observation(observation), layout.parts[:1]
    count = len(first[0].find(observation) if first else observation) if is_batch else 1
    stored = layout.stored(observation, (count,) * is_batch).reshape(count, *layout.shape)
    is_sound = (stored >= 0) & (stored < layout.choices) if layout.choices else np.isfinite(stored)
    if not is_sound.all():
        return None
    outputs = np.empty((count, network.actions.width), np.float32)
    network.prepare()
    network.core.forward(stored, outputs, None, None)
    if not np.isfinite(outputs).all():
        return None
    if policy.training:
        policy.set_training_mode(False)
    allowed = None if masks is None else np.asarray(masks, bool).reshape(outputs.shape)
    actions = likeliest(outputs, allowed, network.actions).reshape(count, *space.shape)
    if isinstance(space, spaces.Box):
        actions = np.minimum(np.maximum(actions, space.low), space.high)
    actions = actions.astype(np.float32) if network.has_bits else actions
    return actions if is_batch else actions.squeeze(0)
