"""The suites that need a CUDA card. Tests run their rows with device="cpu", on small shapes."""

import gc
import statistics
from argparse import Namespace
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import pyacrl
from benchmarks import text
from benchmarks.results import Record, Row
from benchmarks.suite import IncompleteError, Option, Suite
from benchmarks.suites import seeds
from benchmarks.timing import NotInstalledError, Timer, compare
from benchmarks.workloads import Workload, remembering

Ways = Mapping[str, dict[str, Any]]  # the settings of each way to do a row's work
FUSED = {"engine": "fused", "precision": "tf32"}
TORCH = {"engine": "torch", "precision": "tf32"}
JAX = {"engine": "jax", "precision": "tf32"}
FLOAT32 = {"precision": "float32"}


def cartpole(num_envs: int) -> Workload:
    """32 steps, then 4 epochs of 4 minibatches."""
    return Workload(str(num_envs), "CartPole-v1", num_envs, 32, 4, num_envs * 32 // 4)


def wide(*hidden: int) -> Workload:
    return Workload("-".join(map(str, hidden)), "CartPole-v1", 4096, 24, 5, 24576, hidden)


ENV_COUNTS = (4096, 16384, 65536, 262144)
GAE_SHAPES = (*((128, count) for count in ENV_COUNTS), (2048, 1), (65536, 4))
PPO_WAYS: Ways = {
    "Fused, float32 (the default)": FUSED | FLOAT32,
    "JAX, float32": JAX | FLOAT32,
    "Fused, TF32": FUSED,
    "JAX, TF32": JAX,
    "Torch engine, float32": TORCH | FLOAT32,
}
RATIOS = {
    "float32": ("Fused, float32 (the default)", "JAX, float32"),
    "TF32": ("Fused, TF32", "JAX, TF32"),
}

_MEMORY: Ways = {"JAX": JAX, "fused": FUSED, "torch": TORCH}
_LAYERS: Ways = {
    "JAX": JAX,
    **{name: FUSED | {"activation": name} for name in ("tanh", "elu", "silu", "gelu")},
    "layer norm": FUSED | {"layer_norm": True},
}
_WIDE: Ways = {
    "JAX": JAX,
    "auto": FUSED | {"engine": "auto"},
    "compiled": TORCH | {"compile": True},
    "compiled bf16": TORCH | {"compile": True, "precision": "bf16"},
}
NETWORKS: list[tuple[Workload, Ways]] = [
    (remembering("mingru", "mingru", 64, 16384, 32, 1, 65536, recurrent_layers=2), _MEMORY),
    (remembering("gru", "gru", 64, 16384, 32, 1, 65536), _MEMORY),
    (remembering("lstm", "lstm", 64, 16384, 32, 1, 65536), _MEMORY),
    (replace(cartpole(4096), name="layers", hidden=(96, 48)), _LAYERS),
    *((wide(*each), _WIDE) for each in ((256, 256), (512, 256, 128), (1024, 1024))),
]
# Each with its vectorization_mode.
PLACED = [
    (Workload("tiny", "CartPole-v1", 8, 128, 4, 256), "auto"),
    (Workload("small", "CartPole-v1", 64, 128, 4, 2048), "auto"),
    (Workload("many-envs", "CartPole-v1", 1024, 32, 4, 4096), "auto"),
    (Workload("wide-net", "CartPole-v1", 8, 128, 4, 256, (256, 256)), "auto"),
    (Workload("python-env", "CartPole-v1", 64, 64, 4, 1024), "sync"),
]
ATARI = [Workload(str(n), "ALE/Pong-v5", n, 128, 4, 32 * n, hidden=()) for n in (8, 64)]

LEARNING: dict[str, Any] = {"num_envs": 1024, "n_steps": 32, "batch_size": 4096, "n_epochs": 4}
LEARNING |= {"normalize": True, "learning_rate_schedule": "linear"}
GOALS: dict[str, tuple[float, dict[str, Any]]] = {
    "CartPole-v1": (475, {"total_steps": 4_000_000, "learning_rate": 2e-3, "gamma": 0.99}),
    "Pendulum-v1": (-200, {"total_steps": 5_000_000, "learning_rate": 3e-3, "gamma": 0.98}),
}
LEARNERS: Ways = {
    "fused-float32": FUSED | FLOAT32,
    "fused-tf32": FUSED,
    "fused-gru-elu": FUSED | {"recurrent": "gru", "activation": "elu"},
    "fused-gelu-norm": FUSED | {"activation": "gelu", "layer_norm": True},
    "torch-float32": TORCH | FLOAT32,
    "torch-bf16": TORCH | {"precision": "bf16"},
}


def _timers() -> Any:
    return import_module("benchmarks.contenders.on_card")  # loads torch


def _card(_: Namespace) -> dict[str, Any]:
    import torch

    if not torch.cuda.is_available():
        raise NotInstalledError("a CUDA card")
    return {"card": torch.cuda.get_device_name(), "versions": {"CUDA": torch.version.cuda}}


def _rates(
    setups: Mapping[str, Callable[[], Timer]],
    work: float,
    options: Namespace,
    derived: Callable[[Row], Row] = lambda _: {},
) -> Row:
    """The work that each does in a second, and what follows from those rates."""
    import torch

    results = compare(setups, options.seconds, options.repeats)
    gc.collect()
    torch.cuda.empty_cache()  # JAX cannot use what torch has cached
    rates = {name: work / each.median for name, each in results.items() if each.median}
    row = {"rates": rates} | derived(rates)
    if absent := [f"{n} ({r.error or r.skipped})" for n, r in results.items() if not r.median]:
        raise IncompleteError("; ".join(absent), row, any(r.error for r in results.values()))
    return row


def _ppo_timer(workload: Workload, device: str, settings: dict[str, Any]) -> Any:
    if settings["engine"] == "jax":
        return _timers().jax_ppo(workload, device, settings["precision"])
    return _timers().ppo(workload, **{"device": device} | settings)


def ppo(workload: Workload, ways: Ways, options: Namespace, device: str = "cuda") -> Row:
    def ratios(rates: Row) -> Row:
        pairs = {name: pair for name, pair in RATIOS.items() if set(pair) <= set(rates)}
        return {"over_jax": {name: rates[a] / rates[b] for name, (a, b) in pairs.items()}}

    setups = {name: partial(_ppo_timer, workload, device, each) for name, each in ways.items()}
    return _rates(setups, workload.steps, options, ratios)


def step(num_envs: int, options: Namespace, device: str = "cuda") -> Row:
    return _rates({"step()": partial(_timers().step, num_envs, device)}, num_envs, options)


def gae(n_steps: int, num_envs: int, options: Namespace, device: str = "cuda") -> Row:
    timers = _timers()

    def figures(calls: Row) -> Row:
        if len(calls) < 2:
            return {}
        bandwidth = 2 * timers.COPY_BYTES[device] * calls["copy"]  # it reads and writes
        moved = n_steps * num_envs * timers.GAE_BYTES_PER_STEP * calls["gae"]
        return {"seconds": 1 / calls["gae"], "bandwidth": bandwidth, "share": moved / bandwidth}

    setups = {
        "gae": partial(timers.gae, n_steps, num_envs, device),
        "copy": partial(timers.copy, device),
    }
    return _rates(setups, 1, options, figures)


def placed(workload: Workload, mode: str, options: Namespace, device: str = "cuda") -> Row:
    from benchmarks.contenders.with_pyacrl import make_agent

    settings = {"engine": "auto", "vectorization_mode": mode}
    with closing(make_agent(workload, 0, device="auto", **settings)) as agent:
        taken = {"auto": "CPU" if str(agent.device) == "cpu" else "card"}
    places = {"CPU": "cpu", "card": device}
    setups = {name: partial(_ppo_timer, workload, each, settings) for name, each in places.items()}
    return _rates(setups, workload.steps, options, lambda _: taken)


def atari(workload: Workload, options: Namespace, device: str = "cuda") -> Row:
    seeds.require("ale_py")
    setups = {
        name: partial(_ppo_timer, workload, device, {"engine": "auto", "precision": precision})
        for name, precision in (("PPO, float32", "float32"), ("PPO, TF32", "tf32"))
    } | {"ale-py alone": partial(_timers().atari_envs, workload)}
    return _rates(setups, workload.steps, options)


def learn(env_id: str, way: dict[str, Any], _: Namespace, device: str = "cuda") -> Row:
    goal, tuned = GOALS[env_id]
    settings = LEARNING | tuned | way | {"device": device}
    count = 3 if way["engine"] == "fused" else 1
    agents = (pyacrl.PPO(env_id, seed=seed, **settings) for seed in range(count))
    row = {"goal": goal, "scores": seeds.scores(seeds.train_and_score(a, 100) for a in agents)}
    if not statistics.median(row["scores"]) >= goal:
        raise IncompleteError(f"a median score of {goal}", row, is_failure=True)
    return row


def _rate(per_second: float | None) -> str:
    """With no zeros at the end of a fraction, which a figure recorded rounded does not have."""
    if per_second is None:
        return ""
    unit, size = ("M", 1e6) if per_second >= 1e6 else ("k", 1e3)
    return f"{float(text.number(per_second / size).replace(',', '')):,g}{unit}"


def by_env_count(record: Record) -> str:
    names = dict.fromkeys(name for row in record.values() for name in row["rates"])
    lines = [[name, *(_rate(row["rates"].get(name)) for row in record.values())] for name in names]
    for name in RATIOS:
        ratios = [row.get("over_jax", {}).get(name) for row in record.values()]
        if any(ratios):
            lines.append([f"Fused over JAX, {name}", *(text.times(x) if x else "" for x in ratios)])
    return text.table(("Env steps a second", *(f"{int(n):,} envs" for n in record)), lines)


def rate_span(record: Record) -> str:
    rates = [row["rates"][RATIOS["float32"][0]] for row in record.values()]
    return f"{_rate(min(rates))} to {_rate(max(rates))}"


def gae_table(record: Record) -> str:
    def line(shape: str, row: Row) -> tuple[str, ...]:
        n_steps, num_envs = map(int, shape.split("x"))
        share = f"{row['share']:.0%}" if num_envs in ENV_COUNTS else ""  # latency bounds the others
        return f"{n_steps:,}", f"{num_envs:,}", f"{row['seconds'] * 1e6:,.0f} µs", share

    lines = (line(shape, row) for shape, row in record.items() if "seconds" in row)
    return text.table(("Steps", "Envs", "Time of a call", "Share of the copy bandwidth"), lines)


def bandwidth(record: Record) -> str:
    measured = [row["bandwidth"] for row in record.values() if "bandwidth" in row]
    return f"{statistics.median(measured) / 1e9:,.0f} GB/s"


def placed_table(record: Record) -> str:
    header = f"Envs {text.TIMES} steps", "Minibatch", "Net", "Env", "CPU", "Card", "`auto` takes"
    return text.table(
        header,
        (
            (
                f"{workload.num_envs:,} {text.TIMES} {workload.n_steps}",
                f"{workload.batch_size:,}",
                "-".join(map(str, workload.hidden)),
                "Python" if mode == "sync" else "native",
                *(_rate(record[workload.name]["rates"].get(name)) for name in ("CPU", "card")),
                record[workload.name]["auto"],
            )
            for workload, mode in PLACED
            if workload.name in record
        ),
    )


def networks_table(record: Record) -> str:
    lines = ((n, way, _rate(x)) for n, row in record.items() for way, x in row["rates"].items())
    return text.table(("Network", "Way", "Env steps a second"), lines)


def learning_table(record: Record) -> str:
    lines = ((name, row["goal"], seeds.figures(row["scores"])) for name, row in record.items())
    return text.table(("Run", "Goal", "Each seed"), lines)


def suite(name: str, about: str, rows: Any, seconds: float | None = 0.3, **views: Any) -> Suite:
    options = [Option("seconds", seconds, "length of a turn"), Option("repeats", 3, "timed turns")]
    return Suite(
        f"card-{name}",
        about,
        rows,
        views,
        group="card",
        file="results-gpu.json",
        options=options if seconds else (),
        packages=("jax",),
        facts=_card,
    )


SUITES = [
    suite(
        "learning",
        "whether each engine and precision learns CartPole and Pendulum",
        {f"{e}/{name}": partial(learn, e, way) for e in GOALS for name, way in LEARNERS.items()},
        seconds=None,
        table=learning_table,
    ),
    suite(
        "ppo",
        "PPO on CartPole, beside a jitted JAX PPO",
        {str(count): partial(ppo, cartpole(count), PPO_WAYS) for count in ENV_COUNTS},
        table=by_env_count,
        rates=rate_span,
        ratios=lambda record: text.span([row["over_jax"]["float32"] for row in record.values()]),
    ),
    suite(
        "step",
        "step() of CartPole, called from Python",
        {str(count): partial(step, count) for count in ENV_COUNTS},
        seconds=0.075,
        table=by_env_count,
    ),
    suite(
        "gae",
        "gae in a graph, beside a plain copy",
        {f"{t}x{n}": partial(gae, t, n) for t, n in GAE_SHAPES},
        seconds=0.075,
        table=gae_table,
        bandwidth=bandwidth,
    ),
    suite(
        "device",
        "small jobs on the CPU and on the card, and which of them auto takes",
        {workload.name: partial(placed, workload, mode) for workload, mode in PLACED},
        table=placed_table,
    ),
    suite(
        "networks",
        "memories, other layers and wide nets, beside JAX",
        {workload.name: partial(ppo, workload, ways) for workload, ways in NETWORKS},
        seconds=0.2,
        table=networks_table,
    ),
    suite(
        "atari",
        "PPO on Pong, beside the emulators alone",
        {workload.name: partial(atari, workload) for workload in ATARI},
        seconds=2.0,
        table=by_env_count,
        commit=lambda record: seeds.commits(record, record.values()),
    ),
]
