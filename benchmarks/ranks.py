"""Times ranks of one thread each beside one process on the same cores."""

import argparse
import statistics
import subprocess
import sys
import time

from benchmarks import machine
from benchmarks.contenders import with_pyacrl
from benchmarks.workloads import Workload

WORKLOADS = [
    Workload("256-256", "CartPole-v1", 1024, 32, 4, 4096, hidden=(256, 256)),
    Workload("64-64", "CartPole-v1", 1024, 32, 4, 4096),
    Workload("64-64 small", "CartPole-v1", 16, 128, 4, 256),
]
STEPS = 131_072


def train() -> None:
    for workload in WORKLOADS:
        agent = with_pyacrl.make_agent(workload, seed=0).learn(1)
        start = time.perf_counter()
        agent.learn(STEPS)
        if agent.ranks.rank == 0:
            print(STEPS / (time.perf_counter() - start))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ranks", description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--train", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train:
        return train()
    count, own = machine.core_count(), ["-m", "benchmarks.ranks", "--train"]
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    commands = own, [*launcher, "--nproc-per-node", str(count), *own]
    turns = [
        [subprocess.check_output([sys.executable, *each], text=True).split() for each in commands]
        for _ in range(args.repeats)
    ]
    for i, workload in enumerate(WORKLOADS):
        alone, joint = (statistics.median(float(turn[k][i]) for turn in turns) for k in (0, 1))
        rates = f"one process {alone:,.0f} steps/s, {count} ranks {joint:,.0f}"
        print(f"{workload.name}: {rates} ({joint / alone:.0%})")


if __name__ == "__main__":
    main()
