"""PPO on Taxi-v4 with and without its action masks. Scores are exact, from the env's table."""

import argparse

import numpy as np

import pyacrl
from pyacrl.envs import planning

TABLE = pyacrl.make_vec("Taxi-v4").table
STEPS = 1_000_000


def best_score() -> float:
    return planning.solve(TABLE, horizon=200).expected_return


def score(action_masks: bool, seed: int, steps: int = STEPS) -> float:
    agent = pyacrl.PPO(
        "Taxi-v4",
        action_masks=action_masks,
        total_steps=steps,
        num_envs=64,
        n_steps=64,
        batch_size=512,
        n_epochs=4,
        learning_rate=3e-3,
        learning_rate_schedule="linear",
        ent_coef=0.01,
        normalize=True,
        seed=seed,
    )
    greedy = agent.learn().predict(np.arange(TABLE.states))
    return planning.evaluate(TABLE, greedy, horizon=200).expected_return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=STEPS)
    arguments = parser.parse_args()

    print(f"the best policy: {best_score():.2f}")
    for masks in (True, False):
        for seed in arguments.seeds:
            print(f"masks {masks}, seed {seed}: {score(masks, seed, arguments.steps):.2f}")


if __name__ == "__main__":
    main()
