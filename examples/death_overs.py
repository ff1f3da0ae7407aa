"""Trains a bowler with PPO, and plots its critic's win probability ball by ball.

    python examples/death_overs.py [picture.png]

The only reward is 1 for a win, so the critic predicts wins. The exact answer is drawn beside it.
"""

import sys
from typing import Any

import numpy as np

import pyacrl
from pyacrl.envs import death_overs, planning

TABLE = death_overs.table()
FEATURES = np.array(TABLE.features)  # the observation of every state


def train(seed: int) -> pyacrl.PPO:
    return pyacrl.PPO.from_preset("DeathOvers-v0", seed=seed).learn()


def judge(agent: pyacrl.PPO) -> tuple[planning.Solution, float]:
    """The greedy policy's exact values, and the critic's mean error over the states it visits."""
    exact = planning.evaluate(TABLE, agent.predict(FEATURES))
    errors = abs(agent.value(FEATURES) - exact.values)
    return exact, float(np.average(errors, weights=planning.visits(TABLE, exact.policy)))


def play(agent: pyacrl.PPO, seed: int) -> tuple[list[int], bool]:
    """The state before each delivery of one match, and whether the bowler won."""
    envs = pyacrl.make_vec("DeathOvers-v0")
    observations, states = envs.reset(seed=seed)[0], []
    while True:
        states.append(envs.get_attr("s")[0])
        observations, rewards, terminated, _, _ = envs.step(agent.predict(observations))
        if terminated[0]:
            return states, bool(rewards[0])


def commentary(agent: pyacrl.PPO, exact: planning.Solution, seed: int) -> dict[str, list[Any]]:
    """One match: what stood before each delivery, and the two chances of winning from there."""
    states, has_won = play(agent, seed)
    runs, balls, wickets, batters = np.unravel_index(states, death_overs.SHAPE)
    labels = [
        f"{runs[i]} off {balls[i]}\n{wickets[i]} wkt\n{death_overs.BATTERS[batters[i]]}\n"
        + death_overs.DELIVERIES[exact.policy[state].argmax()].replace(" ", "\n")
        for i, state in enumerate(states)
    ]
    return {
        "labels": [*labels, "won" if has_won else "lost"],
        "exact": [*exact.values[states].tolist(), float(has_won)],
        "critic": agent.value(FEATURES[states]).tolist(),
    }


def measure(seed: int = 0) -> dict[str, Any]:
    """Exact win rates, the critic's error, and three matches."""
    wins = {
        f"Always a {delivery}": planning.evaluate(TABLE, np.full(TABLE.states, action))
        for action, delivery in enumerate(death_overs.DELIVERIES)
    }
    agent = train(seed)
    exact, error = judge(agent)
    wins |= {"PPO, greedy": exact, "The best possible": planning.solve(TABLE)}
    return {
        "wins": {bowler: solution.expected_return for bowler, solution in wins.items()},
        "critic_error": error,
        "matches": [commentary(agent, exact, match) for match in range(3)],
    }


def draw(figure: Any, matches: list[dict[str, list[Any]]]) -> None:
    figure.set_size_inches(9.5, 8)
    for match, axes in zip(matches, figure.subplots(len(matches)), strict=True):
        axes.plot(match["exact"], color="0.75", linewidth=5, label="exact")
        axes.plot(match["critic"], "o-", label="critic")
        axes.set_xticks(range(len(match["labels"])), match["labels"], fontsize=8.5)
        axes.set(ylim=(-0.05, 1.05), xmargin=0.03)
    figure.axes[0].set_title("Three matches, before each delivery")
    figure.axes[0].legend()
    figure.supxlabel("runs needed off balls left / wickets in hand / batter / delivery chosen")
    figure.supylabel("bowler's chance of winning")


def main(path: str = "death_overs.png") -> None:
    from matplotlib.figure import Figure

    result = measure()
    for bowler, share in result["wins"].items():
        print(f"{bowler}: wins {share:.1%}")
    print(f"PPO's critic is off by {result['critic_error']:.3f} on average")
    draw(figure := Figure(layout="constrained"), result["matches"])
    figure.savefig(path)
    print(f"Wrote {path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
