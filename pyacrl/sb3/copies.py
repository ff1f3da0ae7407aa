"""A DummyVecEnv deep-copies what each step returns, which takes longer than most envs' steps."""

import contextlib
import copy
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv

_IMMUTABLE = frozenset({bool, int, float, str, np.bool_, np.int64, np.float32, np.float64})


class _Infos(list[Any]):
    def __deepcopy__(self, _: Any) -> list[Any]:
        return [*map(_copy, self)]


class _Arrays(OrderedDict[Any, Any]):
    def __deepcopy__(self, _: Any) -> dict[Any, Any]:
        return OrderedDict(zip(self, map(_copy, self.values()), strict=True))


@contextlib.contextmanager
def quick_copies(envs: Any) -> Iterator[None]:
    """Meanwhile it makes the same copies by a shorter way."""
    if is_known := type(envs) is DummyVecEnv:
        envs.buf_infos, envs.buf_obs = _Infos(envs.buf_infos), _Arrays(envs.buf_obs)
    try:
        yield
    finally:
        if is_known:
            envs.buf_infos, envs.buf_obs = list(envs.buf_infos), OrderedDict(envs.buf_obs)


def _copy(value: Any) -> Any:
    if (kind := type(value)) is dict:
        return {key: x if type(x) in _IMMUTABLE else _copy(x) for key, x in value.items()}
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.copy("K")
    return copy.deepcopy(value)
