"""On-policy actor-critic reinforcement learning with a C++/CUDA core."""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyacrl.algorithms import load
    from pyacrl.algorithms.a2c import A2C
    from pyacrl.algorithms.a3c import A3C
    from pyacrl.algorithms.npg import NPG
    from pyacrl.algorithms.ppo import PPO
    from pyacrl.algorithms.reinforce import REINFORCE
    from pyacrl.algorithms.trpo import TRPO
    from pyacrl.algorithms.vpg import VPG
    from pyacrl.envs import make_vec
    from pyacrl.networks.mlp import MlpPolicy
    from pyacrl.returns import (
        gae,
        monte_carlo_advantage,
        n_step_advantage,
        reward_to_go,
        td_error,
        total_return,
    )
    from pyacrl.rollout.buffer import RolloutBuffer
    from pyacrl.runs.exporting import export_onnx
    from pyacrl.runs.frozen import FrozenPolicy, load_policy
    from pyacrl.training.agent import Agent
    from pyacrl.training.metrics import Metrics
    from pyacrl.training.population import Population

__all__ = [
    "A2C",
    "A3C",
    "NPG",
    "PPO",
    "REINFORCE",
    "TRPO",
    "VPG",
    "Agent",
    "FrozenPolicy",
    "Metrics",
    "MlpPolicy",
    "Population",
    "RolloutBuffer",
    "export_onnx",
    "gae",
    "load",
    "load_policy",
    "make_vec",
    "monte_carlo_advantage",
    "n_step_advantage",
    "reward_to_go",
    "td_error",
    "total_return",
]

# Run from a checkout, this folder hides the installed one, which holds the compiled modules.
__path__ = pkgutil.extend_path(__path__, __name__)

# Imported on use, so that envs, GAE and storage never wait for torch.
_HOMES = {
    "A2C": "algorithms.a2c",
    "A3C": "algorithms.a3c",
    "NPG": "algorithms.npg",
    "REINFORCE": "algorithms.reinforce",
    "TRPO": "algorithms.trpo",
    "VPG": "algorithms.vpg",
    "PPO": "algorithms.ppo",
    "Agent": "training.agent",
    "Metrics": "training.metrics",
    "MlpPolicy": "networks.mlp",
    "Population": "training.population",
    "RolloutBuffer": "rollout.buffer",
    "gae": "returns",
    "monte_carlo_advantage": "returns",
    "n_step_advantage": "returns",
    "reward_to_go": "returns",
    "td_error": "returns",
    "total_return": "returns",
    "export_onnx": "runs.exporting",
    "load": "algorithms",
    "load_policy": "runs.frozen",
    "FrozenPolicy": "runs.frozen",
    "make_vec": "envs",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'pyacrl' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"pyacrl.{_HOMES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})


importlib.import_module("pyacrl.envs")  # registers the native envs with Gymnasium
