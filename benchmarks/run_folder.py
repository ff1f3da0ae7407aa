"""What a run folder's log, checkpoints and progress bar add to the same run of `learn`."""

import argparse
import contextlib
import io
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks import machine, report
from pyacrl.runs.job import Job
from pyacrl.runs.training import open_agent

CARTPOLE, UNTUNED = {"env": "CartPole-v1"}, {"preset": False, "total_steps": 1_000_000}
RUNS = {
    "PPO, CartPole-v1 preset": CARTPOLE,
    "PPO, Acrobot-v1 preset": {"env": "Acrobot-v1"},
    "A2C, 8 envs x 5 steps": CARTPOLE | UNTUNED | {"algo": "a2c", "num_envs": 8},
}


class Terminal(io.StringIO):
    def isatty(self) -> bool:
        return True


def seconds(job: Job, folder: Path | None) -> float:
    with (
        contextlib.closing(open_agent(job, None, True)) as agent,
        contextlib.redirect_stdout(Terminal()),
    ):
        start = time.perf_counter()
        agent.learn(out=folder)
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.run_folder", description=__doc__)
    parser.add_argument("--repeats", type=int, default=9, help="pairs of runs")
    repeats = parser.parse_args().repeats
    table = report.table("Run", "learn(), s", "In a run folder, s", "Added", "Least", "Most")
    for name, values in RUNS.items():
        job, pairs = Job.from_values(values | {"seed": 0}), []
        for _ in range(repeats):
            with tempfile.TemporaryDirectory(dir=".") as folder:  # /tmp may not be a disk
                pairs.append((seconds(job, None), seconds(job, Path(folder))))
        added = [kept / bare - 1 for bare, kept in pairs]
        table.add_row(
            name,
            *(f"{statistics.median(each):.3f}" for each in zip(*pairs, strict=True)),
            *(f"{pick(added):.1%}" for pick in (statistics.median, min, max)),
        )
    report.console.print(f"{machine.cpu_name()}, {machine.core_count()} cores; medians")
    report.console.print(table)


if __name__ == "__main__":
    main()
