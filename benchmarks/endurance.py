"""Trains for a long time and shows that memory stays flat."""

import argparse
import sys

import pyacrl
from benchmarks import machine

ALLOWED_GROWTH = 1.02  # of the peak after the first tenth


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.endurance", description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000_000)
    steps = parser.parse_args().steps

    # Small rollouts, so that a leak in each iteration has many chances to show.
    agent = pyacrl.A2C("CartPole-v1", num_envs=32, n_steps=8, normalize=True, seed=0, device="cpu")
    peaks = []
    for _ in range(10):
        agent.learn(steps // 10)
        peaks.append(machine.peak_rss())
        print(f"{agent.metrics}  peak memory {peaks[-1] / 2**20:.1f} MiB", flush=True)
    return int(peaks[-1] > ALLOWED_GROWTH * peaks[0])


if __name__ == "__main__":
    sys.exit(main())
