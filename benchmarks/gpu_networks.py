"""Time PPO on a card with memories, other layers and wide nets: each way of ours, beside JAX."""

import argparse
import gc
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from benchmarks import gpu_timers, report
from benchmarks.timing import NotInstalledError, Timer, compare, wall_clock
from benchmarks.workloads import Workload, gpu_ppo, remembering

FUSED, TORCH = {"engine": "fused", "precision": "tf32"}, {"engine": "torch", "precision": "tf32"}
Ways = dict[str, dict[str, Any]]

MEMORY_WAYS: Ways = {"fused": FUSED, "torch": TORCH}
LAYER_WAYS: Ways = {name: FUSED | {"activation": name} for name in ("tanh", "elu", "silu", "gelu")}
LAYER_WAYS["layer norm"] = FUSED | {"layer_norm": True}
WIDE_WAYS: Ways = {
    "auto": {"engine": "auto", "precision": "tf32"},
    "compiled": TORCH | {"compile": True},
    "compiled bf16": TORCH | {"compile": True, "precision": "bf16"},
}


def wide(*hidden: int) -> Workload:
    return Workload("-".join(map(str, hidden)), "CartPole-v1", 4096, 24, 5, 24576, hidden)


ROWS: list[tuple[Workload, Ways]] = [
    (remembering("mingru", "mingru", 64, 16384, 32, 1, 65536, recurrent_layers=2), MEMORY_WAYS),
    (remembering("gru", "gru", 64, 16384, 32, 1, 65536), MEMORY_WAYS),
    (remembering("lstm", "lstm", 64, 16384, 32, 1, 65536), MEMORY_WAYS),
    (replace(gpu_ppo(4096), name="layers", hidden=(96, 48)), LAYER_WAYS),
    *((wide(*each), WIDE_WAYS) for each in ((256, 256), (512, 256, 128), (1024, 1024))),
]


def jax_timer(workload: Workload) -> Timer:
    if find_spec("jax") is None or find_spec("optax") is None:
        raise NotInstalledError("jax or optax")
    from benchmarks import jax_ppo, jax_recurrent_ppo

    peer: Any = jax_recurrent_ppo if workload.recurrent else jax_ppo
    shape = {"num_envs": workload.num_envs, "hidden": workload.hidden, "precision": "tf32"}
    return wall_clock(peer.PPO(peer.Config(**shape, **workload.settings, **workload.memory)).train)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_networks", description=__doc__)
    names = [workload.name for workload, _ in ROWS]
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu only tests")
    args = parser.parse_args()
    os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_PLATFORMS": args.device}
    has_failed = False
    for workload, ways in (row for row in ROWS if row[0].name in args.workloads):
        if args.device == "cpu":
            workload = replace(workload, num_envs=8, batch_size=4 * workload.n_steps)
        setups: dict[str, Callable[[], Timer]] = {"JAX": partial(jax_timer, workload)}
        for name, options in ways.items():
            setups[name] = partial(gpu_timers.ppo, workload, args.device, **options)
        results = compare(setups, seconds=0.2, repeats=3)
        rates = (f"{name} {report.rate(workload.steps, each)}" for name, each in results.items())
        report.console.print(f"{workload.name}, steps/s: {', '.join(rates)}")
        report.print_problems(results.items())
        has_failed |= any(each.error for each in results.values())
        gc.collect()
        torch.cuda.empty_cache()
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
