"""Trains A2C, PPO and TRPO on CartPole at rising learning rates, and plots every seed's curve.

    python examples/step_size.py [picture.png]

All three share the network, the rollout, the advantages and the optimiser. In TRPO the learning
rate moves the critic alone: the actor's step is set by its KL bound.
"""

import sys
from typing import Any

import numpy as np

import pyacrl

TRAINERS = (pyacrl.A2C, pyacrl.PPO, pyacrl.TRPO)
LEARNING_RATES = (0.003, 0.03, 0.1, 0.3)
SEEDS = range(5)
STEPS = 200_000
SETTINGS: dict[str, Any] = {
    "num_envs": 16,
    "n_steps": 128,
    "hidden": (32, 32),
    "gae_lambda": 1.0,  # or else A2C would suffer from its critic, which takes fewer steps
    "normalize": True,
    "normalize_advantage": True,
    "optimizer": "adam",
}


def learning_curve(trainer: Any, learning_rate: float, seed: int, steps: int) -> np.ndarray:
    """Rows of steps so far and the mean return of the latest training episodes."""
    curve = []
    # With the whole rollout as the batch, PPO takes A2C's step ten times over, but clipped.
    batch = {} if trainer is pyacrl.A2C else {"batch_size": 2048}
    agent = trainer("CartPole-v1", learning_rate=learning_rate, seed=seed, **SETTINGS, **batch)
    agent.learn(steps, lambda metrics: curve.append((metrics.steps, metrics.episode_return)))
    return np.array(curve)


def measure() -> dict[str, list[np.ndarray]]:
    """Each panel's curves: a row of steps, and one of returns."""
    return {
        f"{trainer.__name__}, learning rate {rate}": [
            learning_curve(trainer, rate, seed, STEPS).T for seed in SEEDS
        ]
        for rate in LEARNING_RATES
        for trainer in TRAINERS
    }


def draw(figure: Any, panels: dict[str, list[Any]]) -> None:
    figure.set_size_inches(9, 7)
    grid = figure.subplots(len(LEARNING_RATES), len(TRAINERS), sharex=True, sharey=True)
    for axes, (title, curves) in zip(grid.flat, panels.items(), strict=True):
        for steps, returns in curves:
            axes.plot(np.divide(steps, 1000), returns, linewidth=1)
        axes.set_title(title, fontsize=10)
    figure.supxlabel("thousands of steps")
    figure.supylabel("training return")


def main(path: str = "step_size.png") -> None:
    from matplotlib.figure import Figure

    panels = measure()
    for title, curves in panels.items():
        print(f"{title}: ends at", *(f"{returns[-1]:.0f}" for _, returns in curves))
    draw(figure := Figure(layout="constrained"), panels)
    figure.savefig(path)
    print(f"Wrote {path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
