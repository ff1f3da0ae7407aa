"""CartPole with both velocities hidden: a policy must remember in order to tell how things move."""

import argparse

import gymnasium
from gymnasium.spaces import Box
from gymnasium.wrappers import TransformObservation

import pyacrl


def positions_only() -> gymnasium.Env:
    env = gymnasium.make("CartPole-v1")
    space = Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return TransformObservation(env, lambda observation: observation[::2], space)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=300_000)
    parser.add_argument("--policies", nargs="+", default=["lstm", "gru", "mlp"])
    arguments = parser.parse_args()

    for policy in arguments.policies:
        for seed in arguments.seeds:
            agent = pyacrl.PPO(
                positions_only,
                recurrent=None if policy == "mlp" else policy,
                recurrent_size=32,
                sequence_length=8,
                hidden=(64,),
                total_steps=arguments.steps,
                num_envs=32,
                n_steps=32,
                batch_size=512,
                n_epochs=8,
                learning_rate=3e-3,
                learning_rate_schedule="linear",
                gamma=0.98,
                normalize=True,
                seed=seed,
            )
            score = agent.learn().evaluate(episodes=100).mean
            print(f"{policy}, seed {seed}: {score:.1f}", flush=True)


if __name__ == "__main__":
    main()
