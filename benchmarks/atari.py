"""Steps per second and peak memory of PPO on an Atari game, beside its bare envs and SB3."""

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks import machine, report
from benchmarks.timing import compare
from benchmarks.worker import Worker
from benchmarks.workloads import Contender, Workload

OURS = Contender("pyacrl", "on_atari.with_pyacrl", ("ale_py",))
PEER = Contender("Stable-Baselines3", "on_atari.with_sb3", ("ale_py", "stable_baselines3", "cv2"))
BARE = Contender("ale-py alone", "on_atari.bare_envs", ("ale_py",))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.atari", description=__doc__)
    add = parser.add_argument
    add("env", nargs="?", default="ALE/Pong-v5")
    add("--num-envs", type=int, default=8, help="(default: 8)")
    add("--n-steps", type=int, default=128, help="of each env in a rollout (default: 128)")
    add("--device", default="cpu", help="of the networks (default: cpu)")
    add("--precision", default="float32", help="of pyacrl's networks (default: float32)")
    add("--repeats", type=int, default=3, help="timed rounds (default: 3)")
    add("--seconds", type=float, default=6.0, help="length of one turn (default: 6)")
    add("--json", type=Path, metavar="FILE", help="also write every round's time here")
    args = parser.parse_args(argv)
    if min(args.num_envs, args.n_steps, args.repeats, args.seconds) <= 0:
        parser.error("--num-envs, --n-steps, --repeats and --seconds must be positive")

    os.environ.update(BENCHMARK_DEVICE=args.device, BENCHMARK_PRECISION=args.precision)
    minibatch = max(args.num_envs * args.n_steps // 4, 2)
    workload = Workload("atari", args.env, args.num_envs, args.n_steps, 4, minibatch)
    report.console.print(f"{machine.cpu_name()}, {machine.core_count()} cores, on {args.device}")
    report.console.print(report.version_list(machine.versions(*machine.PACKAGES, "ale-py")))
    with ExitStack() as stack:
        workers = {
            each.name: stack.enter_context(closing(Worker(sys.executable, each, workload)))
            for each in (OURS, PEER, BARE)
        }
        setups = {name: worker.start for name, worker in workers.items()}
        results = compare(setups, args.seconds, args.repeats)

    rows = report.table(args.env, "median steps/s", "gain", "peak host memory")
    for name, result in results.items():
        result.peak_rss = peak = workers[name].peak_rss
        gain = report.speedup(result, results[PEER.name]) if name == OURS.name else None
        memory = f"{peak / 2**20:,.0f} MiB" if peak else ""
        rows.add_row(name, report.rate(workload.steps, result), report.times(gain), memory)
    report.console.print(rows)
    report.print_problems(results.items())
    report.write_json(args.json, {"atari": results})
    return int(any(result.error for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
