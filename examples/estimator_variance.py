"""Plots the noise and the bias of six policy-gradient estimators, on an MDP with an exact gradient.

    python examples/estimator_variance.py [picture.png]

Each estimate comes from one episode of a fixed policy that has one logit per state and action.
"""

import sys
from typing import Any, NamedTuple

import numpy as np

import pyacrl
from pyacrl.envs import Table, planning

CELLS = 8
EPISODES = 50_000
POLICY = np.tile([0.25, 0.75], (CELLS, 1))  # left, right


def corridor(slip: float = 0.2) -> Table:
    """Each step costs 1 until the right-hand end is reached, and may go the wrong way."""
    cells = np.arange(CELLS).reshape(-1, 1, 1)
    next_states = np.clip(cells + np.array([[-1, 1], [1, -1]]), 0, CELLS - 1)
    return Table(
        np.broadcast_to([1 - slip, slip], next_states.shape),
        start=np.eye(CELLS)[0],
        rewards=-1.0,
        next_states=next_states,
        terminated=next_states == CELLS - 1,
    )


TABLE = corridor()
EXACT = planning.evaluate(TABLE, POLICY)
EXACT_GRADIENT = (
    planning.visits(TABLE, POLICY)[:, None] * POLICY * (EXACT.action_values - EXACT.values[:, None])
)


class Episodes(NamedTuple):
    """One episode a column. The rows after its end are padding."""

    states: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    is_played: np.ndarray


def play(count: int, seed: int) -> Episodes:
    envs, random = pyacrl.make_vec(TABLE, count), np.random.default_rng(seed)
    states, is_played, rows = envs.reset(seed=seed + 1)[0], np.ones(count, bool), []
    while is_played.any():
        actions = (random.random(count) < POLICY[states, 1]).astype(np.int64)
        following, rewards, terminated, _, _ = envs.step(actions)
        rows.append((states, actions, rewards, terminated, is_played))
        states, is_played = following, is_played & ~terminated
    return Episodes(*map(np.stack, zip(*rows, strict=True)))


def estimates(episodes: Episodes, critic: np.ndarray) -> dict[str, np.ndarray]:
    """Each estimator's gradients, [episodes, states, actions]."""
    states, actions, rewards, terminated, is_played = episodes
    count = states.shape[1]
    valued = rewards, critic[states], np.zeros(count), terminated
    weights = {
        "total return": pyacrl.total_return(rewards, terminated, gamma=1.0),
        "reward-to-go": pyacrl.reward_to_go(rewards, terminated, gamma=1.0),
        "less a baseline": pyacrl.monte_carlo_advantage(*valued, gamma=1.0),
        "5-step": pyacrl.n_step_advantage(*valued, gamma=1.0, n=5),
        "GAE, λ = 0.8": pyacrl.gae(*valued, gamma=1.0, gae_lambda=0.8)[0],
        "TD error": pyacrl.td_error(*valued, gamma=1.0),
    }
    cells = np.ravel_multi_index((np.arange(count), states, actions), (count, *POLICY.shape))

    def gradient(weight: np.ndarray) -> np.ndarray:
        sums = np.bincount(cells[is_played], weight[is_played], count * POLICY.size)
        sums = sums.reshape(count, *POLICY.shape)
        # The gradient of log softmax is the action's indicator less the probabilities.
        return sums - POLICY * sums.sum(-1, keepdims=True)

    return {name: gradient(weight) for name, weight in weights.items()}


def measure() -> dict[str, dict[str, list[float]]]:
    """By critic and estimator: the variance of one estimate, and the relative error of the mean."""
    episodes, size = play(EPISODES, seed=0), np.linalg.norm(EXACT_GRADIENT)
    critics = {"exact critic": EXACT.values, "critic at half the true values": EXACT.values / 2}
    return {
        label: {
            name: [float(g.var(0).sum()), float(np.linalg.norm(g.mean(0) - EXACT_GRADIENT) / size)]
            for name, g in estimates(episodes, critic).items()
        }
        for label, critic in critics.items()
    }


def draw(figure: Any, results: dict[str, dict[str, list[float]]]) -> None:
    figure.set_size_inches(9, 3.6)
    noise, bias = figure.subplots(1, 2, sharey=True)
    for offset, (label, result) in zip((-0.2, 0.2), results.items(), strict=True):
        variances, errors = zip(*result.values(), strict=True)
        rows = np.arange(len(result))
        noise.bar_label(noise.barh(rows + offset, variances, 0.4), fmt="{:,.0f}", padding=3)
        bias.bar_label(bias.barh(rows + offset, errors, 0.4, label=label), fmt="{:.0%}", padding=3)
    noise.set_yticks(rows, list(result))
    noise.invert_yaxis()
    noise.set(title="Variance of one episode's estimate", xticks=[], xmargin=0.18)
    bias.set(title=f"Error of the mean of {EPISODES:,} episodes", xticks=[], xmargin=0.14)
    bias.legend()


def main(path: str = "estimator_variance.png") -> None:
    from matplotlib.figure import Figure

    results = measure()
    for label, result in results.items():
        for name, (variance, error) in result.items():
            print(f"{label}, {name}: variance {variance:,.0f}, mean off by {error:.1%}")
    draw(figure := Figure(layout="constrained"), results)
    figure.savefig(path)
    print(f"Wrote {path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
