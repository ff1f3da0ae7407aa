"""Greedy return on CartPole against env steps, beside Stable-Baselines3 with equal settings."""

import argparse

import numpy as np
import torch

import pyacrl
from benchmarks.contenders import with_pyacrl, with_sb3
from benchmarks.solve import EPISODES, ROLLOUTS_PER_CHECK, greedy_return
from benchmarks.workloads import SOLVE

CHECKS, FIRST_SEED = 6, 10  # past the seeds of benchmarks.solve


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.per_step", description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(100, 20), metavar=("OURS", "SB3"))
    counts = parser.parse_args().seeds
    torch.set_num_threads(1)
    workload = SOLVE[0]
    envs = pyacrl.make_vec(workload.env_id, EPISODES)
    print("steps", *(ROLLOUTS_PER_CHECK * workload.steps * (i + 1) for i in range(CHECKS)))
    for library, count in zip((with_pyacrl, with_sb3), counts, strict=True):
        returns = np.zeros((count, CHECKS))
        for seed, row in enumerate(returns, FIRST_SEED):
            train, choose = library.learner(workload, seed)
            for check in range(CHECKS):
                train(ROLLOUTS_PER_CHECK)
                row[check] = greedy_return(envs, choose)
        pairs = zip(returns.mean(0), returns.std(0) / count**0.5, strict=True)
        print(library.__name__, *(f"{mean:.0f}±{error:.0f}" for mean, error in pairs))


if __name__ == "__main__":
    main()
