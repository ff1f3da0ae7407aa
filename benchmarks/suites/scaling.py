"""Looks for cliffs: ten times the size, awkward shapes, more threads, a shared machine, a leak."""

from argparse import Namespace
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks import machine, text
from benchmarks.results import Record, Row
from benchmarks.suite import Suite
from benchmarks.text import TIMES
from benchmarks.timing import calibrate
from benchmarks.versus import SECONDS, Case, Comparison, memory, ratio, ratio_of, way
from benchmarks.worker import Way, Worker
from benchmarks.workloads import DEFAULT, INVENTORY, KEY_DOOR, PPO, SMALL, WIDE, Workload

ONCE, TENFOLD = "Time", "At ten times"
MOST_GROWTH = 11
LEAST_BYTES = 2**22  # less may fit in what the heap had free, so its ratio says nothing
MEDIUM = Workload("medium", "Acrobot-v1", 64, 32, 4, 256)

# Each awkward shape beside a round one.
SHAPES = [
    ("hidden", (33, 33), (32, 32)),
    ("hidden", (50, 50), (48, 48)),
    ("hidden", (65,), (64,)),
    ("hidden", (65, 65), (64, 64)),
    ("hidden", (129, 129, 129), (128, 128, 128)),
    ("hidden", (100, 70, 50, 30), (96, 64, 48, 32)),
    ("hidden", (300, 200), (256, 256)),
    ("batch_size", 33, 32),
    ("batch_size", 1000, 1024),
    ("num_envs", 67, 64),
]


def _ppo(workload: Workload, **options: Any) -> Way:
    needs = ["numba"] * (options.get("vectorization_mode") == "jit")
    return way("with_pyacrl.training", workload, needs=needs, **options)


def _step(count: int, **options: Any) -> Way:
    return way("with_pyacrl.step", Workload("step", "CartPole-v1", count), **options)


def _gae(count: int, **options: Any) -> Way:
    return way("with_pyacrl.gae", Workload("gae", num_envs=count, n_steps=128), **options)


def _growing(workload: Workload, field: str, **options: Any) -> Callable[[int], Way]:
    return lambda count: _ppo(replace(workload, **{field: count}), **options)


def _population(count: int) -> Way:
    return way("with_pyacrl.population", replace(SMALL, agents=count))


LSTM = Workload("lstm", "CartPole-v1", 32, 32, 2, 1024, (64,), recurrent="lstm")
OWN = Workload("own", INVENTORY, 1, 16, 2, 512)
GROWTH: dict[str, tuple[str, Callable[[int], Way], list[int]]] = {
    "envs": ("PPO's envs", _growing(replace(WIDE, n_steps=8), "num_envs"), [100, 10_000]),
    "steps": ("PPO's steps in a rollout", _growing(SMALL, "n_steps"), [100, 20_000]),
    "step": ("envs in `step()`", _step, [1000, 10_000, 100_000]),
    "gae": ("envs in `gae`, of 128 steps", _gae, [1000, 10_000]),
    "jit": (
        "compiled KeyDoor envs",
        _growing(replace(OWN, env_id=KEY_DOOR), "num_envs", vectorization_mode="jit"),
        [5000],
    ),
    "memory-envs": ("envs with an LSTM", _growing(LSTM, "num_envs"), [1000]),
    "memory-steps": (
        "steps in an LSTM's sequence",
        lambda steps: _ppo(replace(LSTM, n_steps=steps, batch_size=16 * steps)),
        [200],
    ),
    "workers": (
        "Inventory envs in workers",
        _growing(OWN, "num_envs", vectorization_mode="async"),
        [100],
    ),
    "population": ("agents in a population", _population, [20]),
}


def _growth(title: str, make: Callable[[int], Way], size: int) -> Case:
    cells = {"What grows": title, "From": f"{size:,}"}
    return Case(cells, {ONCE: make(size), TENFOLD: make(10 * size)}, prime=make(32))


def _growths(row: Row) -> dict[str, float | None]:
    small, large = (row["memory"].get(who, 0) for who in (ONCE, TENFOLD))
    is_known = min(small, large) >= LEAST_BYTES
    return {"time": ratio_of(row, ONCE, TENFOLD), "memory": large / small if is_known else None}


def _grown(kind: str, row: Row) -> str:
    if (growth := _growths(row)[kind]) is None:
        return ""
    bold = "**" * (round(growth, 1) > MOST_GROWTH)
    return f"{bold}{growth:.1f}{TIMES}{bold}"


def _shape(field: str, odd: Any, round_: Any) -> Case:
    awkward, plain = (replace(MEDIUM, **{field: each}) for each in (odd, round_))
    cells = {"Shape": f"`{field}={odd}`", "Beside": f"`{round_}`"}
    notes = {"work": awkward.flops / plain.flops}
    return Case(cells, {"Awkward": _ppo(awkward), "Round": _ppo(plain)}, notes=notes)


def _flop_share(row: Row) -> float:
    return 100 * row["work"] * (ratio_of(row, "Awkward", "Round") or 0)


def _threads(title: str, make: Callable[..., Way], steps: int) -> Case:
    return Case({"Work": title}, {"One thread": make(threads=1), "All threads": make()}, steps)


def _trained(title: str, workload: Workload, **options: Any) -> Case:
    return _threads(title, partial(_ppo, workload, **options), workload.steps)


def _sharing(workload: Workload) -> Case:
    crowd = way("processes.together", _ppo(workload), machine.core_count())
    contenders = {"Alone, on one thread": _ppo(workload, threads=1), "A run on each core": crowd}
    return Case({"Workload": f"`{workload.name}`"}, contenders, workload.steps)


def _endure(options: Namespace) -> Row:
    # Small rollouts, so that a leak in each iteration has many chances to show.
    workload = Workload("endurance", "CartPole-v1", 32, 8)
    with closing(Worker()) as worker:
        timer = worker.set_up(_ppo(workload, algorithm="A2C", normalize=True))
        tenth, peaks = max(1, round(10 * options.seconds / calibrate(timer, options.seconds))), []
        for _ in range(10):
            timer(tenth)
            peaks.append(worker.ask("peak_memory"))
    return {"iterations": 10 * tenth, "steps": 10 * tenth * workload.steps, "peaks": peaks}


def _endurance(record: Record) -> str:
    row = record["a2c"]
    cells = {
        "Steps": text.rate(row["steps"]),
        "Iterations": text.rate(row["iterations"]),
        "Peak memory after a tenth": text.size(row["peaks"][0]),
        "At the end": text.size(row["peaks"][-1]),
    }
    return text.table([*cells], [[*cells.values()]])


SHAPES_TABLE = Comparison(
    "shapes",
    "Awkward widths, depths and batch sizes, beside round ones",
    {f"{each[0]}={each[1]}".replace(" ", ""): _shape(*each) for each in SHAPES},
    {"FLOP rate": lambda row: f"{_flop_share(row):.0f}%"},
    "scaling",
    seconds=0.1,
)
COMPARISONS = [
    Comparison(
        "growth",
        "Time and memory at ten times the size",
        {
            f"{name}-{size}": _growth(title, make, size)
            for name, (title, make, sizes) in GROWTH.items()
            for size in sizes
        },
        {
            TENFOLD: partial(_grown, "time"),
            "Memory": lambda row: memory(ONCE)(row) if _growths(row)["memory"] else "",
            "Memory at ten times": partial(_grown, "memory"),
        },
        "scaling",
        packages=["numba"],
        seconds=0.15,
    ),
    Comparison(
        "threads",
        "All threads beside one",
        {
            **{each.name: _trained(f"PPO, `{each.name}`", each) for each in PPO},
            "tiny": _trained(
                "PPO, 16 units, batch 16", replace(SMALL, batch_size=16, hidden=(16,))
            ),
            "shared": _trained("PPO, `small` with a shared trunk", SMALL, shared=True),
            "python-env": _trained("PPO, `small` in Python", SMALL, vectorization_mode="sync"),
            **{
                f"step-{n}": _threads(f"`step()`, {n:,} envs", partial(_step, n), n)
                for n in (4096, 10**6)
            },
            **{
                f"gae-{n}": _threads(f"`gae`, 128 {TIMES} {n:,}", partial(_gae, n), 128 * n)
                for n in (600, 4096)
            },
        },
        {"Ratio": ratio("All threads", "One thread")},
        "scaling",
        seconds=0.1,
    ),
    Comparison(
        "sharing",
        "As many runs at once as there are cores, each with its default threads",
        {each.name: _sharing(each) for each in (SMALL, DEFAULT, WIDE)},
        {"Ratio": ratio("A run on each core", "Alone, on one thread")},
        "scaling",
    ),
]
SUITES = [
    *(each.suite() for each in COMPARISONS),
    SHAPES_TABLE.suite({"share": lambda record: text.span([*map(_flop_share, record.values())])}),
    Suite(
        "endurance",
        "Peak memory over a long run",
        {"a2c": _endure},
        {"table": _endurance},
        options=[SECONDS],
    ),
]
