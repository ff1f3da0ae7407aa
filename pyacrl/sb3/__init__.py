"""Drop-ins for Stable-Baselines3: its algorithms on the fused engine, a VecEnv and a buffer."""

from typing import Any

try:
    import stable_baselines3  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "stable_baselines3":
        raise
    raise ModuleNotFoundError(
        "pyacrl.sb3 needs Stable-Baselines3: pip install 'pyacrl[sb3]'", name=error.name
    ) from None

from pyacrl.sb3.algorithms import A2C, PPO
from pyacrl.sb3.buffer import RolloutBuffer
from pyacrl.sb3.vec_env import VecEnv

__all__ = ["A2C", "PPO", "RolloutBuffer", "VecEnv"]


def __getattr__(name: str) -> Any:
    if name != "MaskablePPO":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from pyacrl.sb3.maskable import MaskablePPO  # sb3-contrib is optional

    return MaskablePPO
