"""Time pyacrl's CUDA envs, GAE and PPO, the last beside a jitted JAX PPO on the same card."""

import argparse
import gc
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks import gpu_timers, machine, report
from benchmarks.timing import NotInstalledError, Result, Timer, compare, wall_clock
from benchmarks.workloads import GPU_ENVS, GPU_GAE_STEPS, GPU_LONG_GAE, gpu_ppo

PYACRL_PPO = (("fused", "float32"), ("fused", "tf32"), ("torch", "float32"))
JAX_PRECISIONS = ("float32", "tf32")
RATIOS = (
    ("fused float32", "JAX float32"),
    ("fused tf32", "JAX tf32"),
    ("fused float32", "torch float32"),
)
PPO_CELLS = [" ".join(cell) for cell in (*PYACRL_PPO, *(("JAX", p) for p in JAX_PRECISIONS))]

JaxAgents = dict[tuple[int, str], Future[Any]]


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--envs", nargs="+", type=int, default=GPU_ENVS, metavar="N", help="a row for each count")
    add("--repeats", type=int, default=3, help="timed rounds (default: 3)")
    add("--seconds", type=float, default=0.3, help="length of one PPO turn (default: 0.3)")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu only tests the logic")
    add("--json", type=Path, metavar="FILE", help="also write every round's time here")
    args = parser.parse_args(argv)
    args.envs = list(dict.fromkeys(args.envs))
    if min(*args.envs, args.repeats, args.seconds) <= 0:
        parser.error("--envs, --repeats and --seconds must be positive")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    return args


def compile_jax(env_counts: Sequence[int], device: str) -> JaxAgents:
    """Compile all at once, and wait: XLA's autotuner would disturb timings and captures."""
    if find_spec("jax") is None or find_spec("optax") is None:
        return {}
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # torch shares the card
    os.environ["JAX_PLATFORMS"] = device  # an error is better than a silent turn to the CPU
    with ThreadPoolExecutor(machine.core_count()) as pool:
        return {
            (num_envs, precision): pool.submit(_jax_agent, num_envs, precision)
            for num_envs in env_counts
            for precision in JAX_PRECISIONS
        }


def _jax_agent(num_envs: int, precision: str) -> Any:
    from benchmarks.jax_ppo import PPO, Config

    workload = gpu_ppo(num_envs)
    settings: dict[str, Any] = workload.settings
    return PPO(Config(num_envs, hidden=workload.hidden, precision=precision, **settings))


def _jax_timer(agent: Future[Any] | None) -> Timer:
    if agent is None:
        raise NotInstalledError("jax or optax")
    return wall_clock(agent.result().train)


def measure_kernels(
    setups: Mapping[str, Callable[[], Timer]], args: argparse.Namespace
) -> dict[str, Result]:
    """A short turn holds hundreds of such calls, and leaves the card's time to PPO."""
    return compare(setups, args.seconds / 4, args.repeats)


def measure_row(num_envs: int, agents: JaxAgents, args: argparse.Namespace) -> dict[str, Result]:
    kernels = {
        "step": partial(gpu_timers.step, num_envs, args.device),
        "gae": partial(gpu_timers.gae, GPU_GAE_STEPS, num_envs, args.device),
    }
    trainers = {
        " ".join(cell): partial(gpu_timers.ppo, gpu_ppo(num_envs), args.device, *cell)
        for cell in PYACRL_PPO
    } | {f"JAX {p}": partial(_jax_timer, agents.pop((num_envs, p), None)) for p in JAX_PRECISIONS}
    row = measure_kernels(kernels, args) | compare(trainers, args.seconds, args.repeats)
    gc.collect()
    torch.cuda.empty_cache()  # JAX cannot use what torch has cached
    return row


def print_table(rows: Mapping[int, Mapping[str, Result]], bandwidth: float | None) -> None:
    table = report.table(
        "envs",
        "step()\nsteps/s",
        f"gae T={GPU_GAE_STEPS}\nµs",
        "gae\nof copy",
        *(f"PPO {cell} steps/s".replace(" ", "\n") for cell in PPO_CELLS),
        *(f"{ours} /\n{peer}" for ours, peer in RATIOS),
    )
    for num_envs, row in rows.items():
        moved = GPU_GAE_STEPS * num_envs * gpu_timers.GAE_BYTES_PER_STEP
        seconds = row["gae"].median
        table.add_row(
            f"{num_envs:,}",
            report.rate(num_envs, row["step"]),
            report.microseconds(row["gae"]),
            f"{moved / seconds / bandwidth:.0%}" if seconds and bandwidth else "",
            *(report.rate(gpu_ppo(num_envs).steps, row[cell]) for cell in PPO_CELLS),
            *(report.times(report.speedup(row[ours], row[peer])) for ours, peer in RATIOS),
        )
    report.console.print(table)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    start = time.perf_counter()

    def progress(stage: str) -> None:
        print(f"{time.perf_counter() - start:5.1f} s  {stage}", file=sys.stderr)

    agents = compile_jax(args.envs, args.device)
    progress(f"compiled {len(agents)} JAX programs")

    long_gae = {f"{t}x{n}": partial(gpu_timers.gae, t, n, args.device) for t, n in GPU_LONG_GAE}
    others = measure_kernels({"copy": partial(gpu_timers.copy, args.device), **long_gae}, args)
    copy = others["copy"].median
    bandwidth = 2 * gpu_timers.COPY_BYTES[args.device] / copy if copy else None
    name = torch.cuda.get_device_name() if args.device == "cuda" else machine.cpu_name()
    versions = machine.versions("pyacrl", "torch", "jax", "optax")
    rows: dict[int, dict[str, Result]] = {}
    record = {"device": name, "versions": versions, "copy_bandwidth": bandwidth, "others": others}
    for num_envs in args.envs:
        rows[num_envs] = measure_row(num_envs, agents, args)
        report.write_json(args.json, record | {"rows": rows})
        progress(f"timed {num_envs:,} envs")

    cells = {f"{cell} at {n} envs": r for n, row in rows.items() for cell, r in row.items()}
    failures = [(cell, result) for cell, result in (others | cells).items() if result.error]
    report.print_problems(failures)
    print_table(rows, bandwidth)
    shapes = ", ".join(f"{shape} {report.microseconds(others[shape])}" for shape in long_gae)
    report.console.print(f"gae at long T (TxN, µs): {shapes}")
    copy_rate = f"{bandwidth / 1e9:,.0f} GB/s" if bandwidth else "failed"
    report.console.print(
        f"{name}; copy (read + write) {copy_rate}; {report.version_list(versions)}"
    )
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
