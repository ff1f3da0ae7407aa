"""Time pyacrl beside its peers on the CPU. Each library keeps its default thread count."""

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks import machine, report
from benchmarks.timing import Result, compare
from benchmarks.worker import ROOT, Worker
from benchmarks.workloads import SGEMM, SGEMM_SIZE, SUITES, Contender, Workload

PAUSE = 0.25  # between turns: OpenMP threads spin for up to 0.2 s before they sleep


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (default: all)")
    add("--workloads", nargs="+", metavar="NAME", help="only these, such as small or cartpole-8")
    add("--repeats", type=int, default=5, help="timed rounds (default: 5)")
    add("--seconds", type=float, default=1.0, help="length of one turn (default: 1)")
    add("--jax-python", default=sys.executable, metavar="PATH", help="interpreter with rejax")
    add("--json", type=Path, metavar="FILE", help="also write every round's time here")
    args = parser.parse_args(argv)

    args.suites = args.suites or list(SUITES)
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no suite {', '.join(sorted(unknown))}; choose from {', '.join(SUITES)}")
    names = list(dict.fromkeys(w.name for suite in args.suites for w in SUITES[suite].workloads))
    args.workloads = args.workloads or names
    if unknown := set(args.workloads) - set(names):
        parser.error(f"no workload {', '.join(sorted(unknown))}; choose from {', '.join(names)}")
    if args.repeats < 1 or args.seconds <= 0:
        parser.error("--repeats and --seconds must be positive")
    if (python := shutil.which(args.jax_python)) is None:
        parser.error(f"--jax-python: {args.jax_python} is not an executable")
    args.jax_python = os.path.abspath(python)  # resolving links would leave a virtual environment
    return args


def measure(
    contenders: Sequence[Contender], workload: Workload, args: argparse.Namespace
) -> dict[str, Result]:
    with ExitStack() as stack:
        workers = {
            c.name: stack.enter_context(
                closing(Worker(args.jax_python if c.jax else sys.executable, c, workload))
            )
            for c in contenders
            if c.only_env in (None, workload.env_id)
        }
        setups = {name: worker.start for name, worker in workers.items()}
        results = compare(setups, args.seconds, args.repeats, PAUSE)
    for name, worker in workers.items():
        results[name].peak_rss = worker.peak_rss
    return results


def versions(jax_python: str) -> dict[str, str]:
    command = [jax_python, "-m", "benchmarks.machine"]
    lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    return machine.versions(*machine.PACKAGES) | dict(line.split() for line in lines)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    record: dict[str, Any] = {
        "cpu": machine.cpu_name(),
        "cores": machine.core_count(),
        "versions": {"Python": sys.version.split()[0]} | versions(args.jax_python),
        "sgemm_gflops": None,
        "workloads": [],
    }
    report.console.print(f"{record['cpu']}, {record['cores']} cores")
    report.console.print(report.version_list(record["versions"]))

    every: list[Result] = []
    if any(SUITES[name].flops for name in args.suites):
        (sgemm,) = measure([SGEMM], Workload("sgemm"), args).values()
        every.append(sgemm)
        report.print_problems([("sgemm", sgemm)])
        if sgemm.median:  # the best round, because it stands for the machine's limit
            record["sgemm_gflops"] = 2 * SGEMM_SIZE**3 / min(sgemm.seconds) / 1e9
            report.console.print(f"torch sgemm, all cores: {record['sgemm_gflops']:,.0f} GFLOP/s")

    for name in args.suites:
        suite = SUITES[name]
        for workload in (w for w in suite.workloads if w.name in args.workloads):
            results = measure(suite.contenders, workload, args)
            every.extend(results.values())
            report.print_workload(name, suite, workload, results, record["sgemm_gflops"])
            record["workloads"].append({"suite": name, **asdict(workload), "results": results})
            report.write_json(args.json, record)
    return int(any(result.error for result in every))


if __name__ == "__main__":
    sys.exit(main())
