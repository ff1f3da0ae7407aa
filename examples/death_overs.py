"""Trains a bowler with PPO, and plots its critic's win probability ball by ball.

    python examples/death_overs.py [picture.png]

The only reward is 1 for a win, so the critic predicts wins. The exact answer is drawn beside it.
"""

import sys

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


def plot(agent: pyacrl.PPO, exact: planning.Solution, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 9), layout="constrained")
    for seed, axes in enumerate(figure.subplots(3)):
        states, has_won = play(agent, seed)
        runs, balls, wickets, batters = np.unravel_index(states, death_overs.SHAPE)
        labels = [
            f"{runs[i]} off {balls[i]}\n{wickets[i]} wkt\n{death_overs.BATTERS[batters[i]]}\n"
            + death_overs.DELIVERIES[exact.policy[state].argmax()]
            for i, state in enumerate(states)
        ]
        axes.plot([*exact.values[states], has_won], color="0.75", linewidth=5, label="exact")
        axes.plot(agent.value(FEATURES[states]), "o-", label="critic")
        axes.set_xticks(range(len(states) + 1), [*labels, "won" if has_won else "lost"], fontsize=8)
        axes.set(ylim=(-0.05, 1.05), ylabel="bowler's chance of winning")
    figure.axes[0].set_title("Three matches, before each delivery")
    figure.axes[0].legend()
    figure.supxlabel("runs needed off balls left / wickets in hand / batter / delivery chosen")
    figure.savefig(path, dpi=100)


def main(path: str = "death_overs.png") -> None:
    for action, delivery in enumerate(death_overs.DELIVERIES):
        constant = planning.evaluate(TABLE, np.full(TABLE.states, action))
        print(f"Always a {delivery}: wins {constant.expected_return:.1%}")
    print(f"The best possible bowler: wins {planning.solve(TABLE).expected_return:.1%}")
    agent = train(seed=0)
    exact, error = judge(agent)
    print(f"PPO: wins {exact.expected_return:.1%}; its critic is off by {error:.3f} on average")
    plot(agent, exact, path)
    print(f"Wrote {path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
