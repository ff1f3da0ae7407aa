"""What an env's normalising wrapper does to observations, for a policy to do with no env."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from gymnasium import vector

from pyacrl.arrays import FLOAT32, is_tensor, to_numpy
from pyacrl.envs.batch import EnvBatch
from pyacrl.envs.hosted import statistics
from pyacrl.envs.masks import holds_envs

_NORMALIZERS = ("NormalizeObservation", "VecNormalize")
# They pass observations on as they are.
_NAMES = frozenset(
    {"TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "Autoreset", "RecordVideo", "Monitor"}
    | {"RecordEpisodeStatistics", "NormalizeReward", "TransformReward", "ClipReward", "ClipAction"}
    | {"RescaleAction", "TransformAction", "VecMonitor", "VecCheckNan", "VecVideoRecorder"}
)
_KINDS = (
    *(gymnasium.RewardWrapper, gymnasium.ActionWrapper),
    *(vector.VectorRewardWrapper, vector.VectorActionWrapper),
)


class _Layer(NamedTuple):
    name: str
    attributes: Mapping[str, Any]
    is_harmless: bool = False


def describe(batch: EnvBatch) -> dict[str, Any] | None:
    """For a checkpoint. `obstacle` says why doing the same might not give what the policy saw."""
    if not batch.has_statistics or "obs_rms" not in batch.statistics():
        return None
    obstacle = None
    for name, own, is_harmless in _layers(batch.envs):
        if name in _NORMALIZERS and own.get("norm_obs", True):
            if "epsilon" not in own:
                obstacle = obstacle or f"the epsilon of {name} could not be read"
            clip = float(own.get("clip_obs", math.inf))
            return {
                "epsilon": float(own.get("epsilon", 1e-8)),
                "clip": clip if clip < math.inf else None,
                "keys": [*own["obs_rms"]] if isinstance(own.get("obs_rms"), dict) else None,
                "obstacle": obstacle,
            }
        if not (is_harmless or name in _NAMES or name in _NORMALIZERS):
            obstacle = f"{name} comes after it, and may change them further"
    return {"obstacle": "a class of your own keeps those statistics"}


class WrapperStatistics:
    """Standardises observations as the wrapper did. Of one for each env, the first counts."""

    def __init__(self, moments: list[dict[str, Any]], how: dict[str, Any] | None) -> None:
        how = how or {"obstacle": "the checkpoint is too old to say what else the wrappers did"}
        self.obstacle: str | None = how["obstacle"]
        self._clip, self._keys = how.get("clip") or math.inf, how.get("keys")
        epsilon = how.get("epsilon", 1e-8)
        self._moments = [
            (to_numpy(x["mean"]), np.sqrt(to_numpy(x["var"]) + epsilon)) for x in moments
        ]

    def __call__(self, observation: Any) -> Any:
        """One observation or a batch."""
        if self._keys is None:
            return self._standardized(observation, *self._moments[0])
        pairs = zip(self._keys, self._moments, strict=True)
        own = {k: self._standardized(observation[k], *x) for k, x in pairs if k in observation}
        return {**observation, **own}

    def _standardized(self, given: Any, mean: Any, deviation: Any) -> Any:
        array = to_numpy(given, "the observation")
        if mean.shape not in (array.shape, array.shape[1:]):  # or it would be broadcast
            raise ValueError(
                f"the observation must have shape {mean.shape}, or that with a batch axis first, "
                f"not {array.shape}"
            )
        if not np.isfinite(array).all():  # which clipping would hide
            raise ValueError("the observation is not finite")
        result = np.clip((array - mean) / deviation, -self._clip, self._clip).astype(FLOAT32)
        return torch.as_tensor(result, device=given.device) if is_tensor(given) else result


def _layers(env: Any) -> Iterator[_Layer]:
    """The wrappers, from the outside in: those of the batch, and then those of its first env."""
    own, is_wrapper = vars(env), isinstance(env, gymnasium.Wrapper | vector.VectorWrapper)
    if is_wrapper or "venv" in own:
        yield _Layer(type(env).__name__, own, isinstance(env, _KINDS))
        yield from _layers(env.venv if "venv" in own else env.env)
    elif "inner" in own:  # our view of another library's batch
        yield from _layers(own["inner"])
    elif isinstance(env, vector.SyncVectorEnv):
        yield from _layers(env.envs[0])
    elif holds_envs(env):  # in other processes, where only the outermost epsilon can be asked for
        names = re.findall(r"<(\w+)(?=<)", env.call("__str__")[0])
        for i, name in enumerate(names):
            is_known = name in _NORMALIZERS and "NormalizeReward" not in names[:i]
            yield _Layer(name, {"epsilon": statistics.find(env, "epsilon")[0]} if is_known else {})
