"""PPO on Taxi-v4 with and without its action masks. Scores are exact, from the env's table."""

import argparse

import numpy as np

import pyacrl
from pyacrl.envs import planning


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=1_000_000)
    arguments = parser.parse_args()

    table = pyacrl.make_vec("Taxi-v4").table
    print(f"the best policy: {planning.solve(table, horizon=200).expected_return:.2f}")
    for action_masks in (True, False):
        for seed in arguments.seeds:
            agent = pyacrl.PPO(
                "Taxi-v4",
                action_masks=action_masks,
                total_steps=arguments.steps,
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
            greedy = agent.learn().predict(np.arange(table.states))
            score = planning.evaluate(table, greedy, horizon=200).expected_return
            print(f"masks {action_masks}, seed {seed}: {score:.2f}", flush=True)


if __name__ == "__main__":
    main()
