"""Trains the general preset on mpe2's simple_spread, and prints greedy returns."""

import argparse
import statistics
import time

from mpe2 import simple_spread_v4

import pyacrl


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.players", description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=2_000_000)
    parser.add_argument("--mode", choices=("sync", "async"), default="async")
    args, scores = parser.parse_args(), []
    for seed in args.seeds:
        settings = {"total_steps": args.steps, "vectorization_mode": args.mode, "seed": seed}
        agent = pyacrl.PPO.from_preset(simple_spread_v4.parallel_env, **settings)
        start = time.perf_counter()
        rate = agent.learn().num_timesteps / (time.perf_counter() - start)
        scores.append(agent.evaluate(200).mean)
        agent.close()
        print(f"seed {seed}: {scores[-1]:.1f}, at {rate:,.0f} steps/s", flush=True)
    print(f"median {statistics.median(scores):.1f}")


if __name__ == "__main__":
    main()
