"""Trains CartPole and Pendulum on a GPU in each engine and precision, and checks the scores."""

import statistics
import sys
import time
from typing import Any

import pyacrl

SEEDS = 3
SHAPE: dict[str, Any] = {"num_envs": 1024, "n_steps": 32, "batch_size": 4096, "n_epochs": 4}
TASKS: dict[str, tuple[float, dict[str, Any]]] = {
    "CartPole-v1": (475, {"total_steps": 4_000_000, "learning_rate": 2e-3, "gamma": 0.99}),
    "Pendulum-v1": (-200, {"total_steps": 5_000_000, "learning_rate": 3e-3, "gamma": 0.98}),
}
VARIANTS: list[dict[str, Any]] = [
    {"engine": "fused", "precision": "float32"},
    {"engine": "fused", "precision": "tf32"},
    {"engine": "fused", "precision": "tf32", "recurrent": "gru", "activation": "elu"},
    {"engine": "fused", "precision": "tf32", "activation": "gelu", "layer_norm": True},
    {"engine": "torch", "precision": "float32"},
    {"engine": "torch", "precision": "bf16"},
]


def main(device: str = "cuda") -> int:
    missed = 0
    for env, (goal, tuned) in TASKS.items():
        for variant in VARIANTS:
            settings = SHAPE | tuned | variant | {"device": device}
            scores, seconds = [], []
            for seed in range(SEEDS if variant["engine"] == "fused" else 1):
                agent = pyacrl.PPO(
                    env, seed=seed, normalize=True, learning_rate_schedule="linear", **settings
                )
                start = time.perf_counter()
                agent.learn()
                seconds.append(time.perf_counter() - start)
                scores.append(agent.evaluate().mean)
            score = statistics.median(scores)
            missed += score < goal
            print(
                f"{env} {variant}: return {score:.1f} (goal {goal}) after "
                f"{agent.num_timesteps:,} steps in {statistics.median(seconds):.2f} s"
            )
    return min(missed, 1)


if __name__ == "__main__":
    sys.exit(main())
