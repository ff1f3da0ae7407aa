"""Looks for cliffs: awkward shapes, ten times the size, a second thread, and a shared machine."""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import pyacrl
from benchmarks import report
from benchmarks.contenders import inputs, with_pyacrl
from benchmarks.timing import Job, calibrate, compare, repeat, wall_clock
from benchmarks.workloads import PPO, Workload

SMALL, DEFAULT, WIDE = PPO[:3]
MEDIUM = Workload("medium", "Acrobot-v1", 64, 32, 4, 256)

# Each awkward shape beside a round one.
SHAPES = [
    ({"hidden": (33, 33)}, {"hidden": (32, 32)}),
    ({"hidden": (50, 50)}, {"hidden": (48, 48)}),
    ({"hidden": (65,)}, {"hidden": (64,)}),
    ({"hidden": (65, 65)}, {"hidden": (64, 64)}),
    ({"hidden": (129, 129, 129)}, {"hidden": (128, 128, 128)}),
    ({"hidden": (100, 70, 50, 30)}, {"hidden": (96, 64, 48, 32)}),
    ({"hidden": (300, 200)}, {"hidden": (256, 256)}),
    ({"batch_size": 33}, {"batch_size": 32}),
    ({"batch_size": 1000}, {"batch_size": 1024}),
    ({"num_envs": 67}, {"num_envs": 64}),
]


def ratio(first: Callable[[], Job], second: Callable[[], Job], seconds: float) -> float:
    """The time of a unit of the first job over that of the second."""
    setups = {"first": lambda: wall_clock(first()), "second": lambda: wall_clock(second())}
    results = compare(setups, seconds, repeats=15)
    report.print_problems(results.items())
    return report.speedup(results["second"], results["first"]) or float("nan")


def ppo(workload: Workload, **options: object) -> Callable[[], Job]:
    return partial(with_pyacrl.ppo, workload, **options)


def stepping(env_id: str, num_envs: int, threads: int | None = None) -> Callable[[], Job]:
    return lambda: inputs.random_stepping(pyacrl.make_vec(env_id, num_envs, threads=threads))


def gae(n_steps: int, num_envs: int, threads: int | None = None) -> Callable[[], Job]:
    arrays = inputs.rollout(Workload("gae", num_envs=num_envs, n_steps=n_steps))
    return lambda: repeat(partial(pyacrl.gae, *arrays, threads=threads))


def shapes(seconds: float) -> None:
    print("FLOP rate of an awkward shape, as a share of the round shape's")
    for changes in SHAPES:
        odd, round_ = (replace(MEDIUM, **each) for each in changes)  # type: ignore[arg-type]
        share = odd.flops / round_.flops / ratio(ppo(odd), ppo(round_), seconds)
        print(f"  {changes[0]}: {share:.0%}")


def growth(seconds: float) -> None:
    print("Time at ten times the size")
    cases: dict[str, tuple[Callable[[int], Callable[[], Job]], list[int]]] = {
        "PPO, envs": (
            lambda n: ppo(replace(WIDE, num_envs=n, n_steps=8)),
            [1, 100, 10_000, 100_000],
        ),
        "PPO, steps": (lambda n: ppo(replace(SMALL, n_steps=n)), [100, 10_000]),
        "step(), envs": (partial(stepping, "CartPole-v1"), [100, 1000, 10_000, 100_000]),
        "gae, envs": (partial(gae, 128), [10, 1000, 10_000]),
    }
    for name, (make, sizes) in cases.items():
        for n in sizes:
            print(f"  {name} {n:,} to {10 * n:,}: {ratio(make(10 * n), make(n), seconds):.1f}x")


def threads(seconds: float) -> None:
    print("Speed on two threads over that on one")
    tiny = replace(SMALL, batch_size=16, hidden=(16,))
    cases: dict[str, Callable[..., Callable[[], Job]]] = {
        **{f"PPO {each.name}": partial(ppo, each) for each in PPO},
        "PPO, 16 units": partial(ppo, tiny),
        "PPO, shared trunk": partial(ppo, SMALL, shared=True),
        "PPO, Python env": partial(ppo, replace(SMALL, env_id="gymnasium:CartPole-v1")),
        **{
            f"step(), {n:,} envs": partial(stepping, "CartPole-v1", n)
            for n in (4096, 10_000, 10**6)
        },
        **{f"gae, 128 x {n:,}": partial(gae, 128, n) for n in (600, 2048, 4096)},
    }
    for name, make in cases.items():
        print(f"  {name}: {ratio(make(threads=1), make(threads=2), seconds):.2f}x")


def run_from(start: float, workload: Workload, threads: int) -> float:
    """Rollouts a second, over the two seconds from `start`."""
    timer = wall_clock(with_pyacrl.ppo(workload, threads=threads))
    units = calibrate(timer, 0.1)
    time.sleep(max(start - time.time(), 0))
    rounds = []
    while not rounds or time.time() < start + 2:
        rounds.append(timer(units))
    return units / statistics.mean(rounds)


def sharing(_: float) -> None:
    print("Each of two runs at once, as a share of a lone single-threaded run")
    for index, workload in enumerate((SMALL, DEFAULT, WIDE)):
        alone = run_from(time.time(), workload, 1)
        code = (
            f"from benchmarks.scaling import *; print(run_from({time.time() + 4}, PPO[{index}], 2))"
        )
        pair = [
            subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) for _ in "ab"
        ]
        print(
            f"  {workload.name}: {min(float(each.communicate()[0]) for each in pair) / alone:.0%}"
        )


def main() -> None:
    parts = {each.__name__: each for each in (shapes, growth, threads, sharing)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--seconds", type=float, default=0.05, help="length of one turn")
    args = parser.parse_args()
    for name in args.parts:
        parts[name](args.seconds)


if __name__ == "__main__":
    main()
