"""Results as text and as JSON."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.timing import Result
from benchmarks.workloads import Suite, Workload

# A fixed width keeps figures whole when the output goes to a file.
console = Console(width=160, highlight=False, markup=False)


def table(*columns: str) -> Table:
    result = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for index, column in enumerate(columns):
        result.add_column(column, justify="right" if index else "left")
    return result


def rate(steps: int, result: Result) -> str:
    if result.median is None:
        return _status(result)
    value = steps / result.median
    scale, suffix = next(
        (p for p in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if value >= p[0]), (1, "")
    )
    return f"{value / scale:.4g}{suffix}"


def microseconds(result: Result) -> str:
    return _status(result) if result.median is None else f"{result.median * 1e6:,.1f}"


def speedup(ours: Result, peer: Result) -> float | None:
    return peer.median / ours.median if ours.median and peer.median else None


def times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:,.2f}x"


def version_list(versions: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def write_json(path: Path | None, record: Mapping[str, object]) -> None:
    """Called after each workload, so that an interrupted run keeps what it has measured."""
    if path is not None:
        text = json.dumps(record, indent=2, default=lambda r: asdict(r) | {"median": r.median})
        path.write_text(text + "\n")


def print_problems(results: Iterable[tuple[str, Result]]) -> None:
    for name, result in results:
        if result.error:
            console.print(f"{name} failed:\n{result.error}", style="red", soft_wrap=True)
        elif result.skipped:
            console.print(f"{name} skipped: {result.skipped}")


def print_workload(
    suite_name: str,
    suite: Suite,
    workload: Workload,
    results: Mapping[str, Result],
    sgemm_gflops: float | None,
) -> None:
    ours, *_ = results.values()
    unit = "µs/call" if suite.per_call else "steps/s"
    rows = table("", f"median {unit}", "spread", "pyacrl's ratio", "peak RSS")
    ratios: dict[str, float] = {}
    for name, result in results.items():
        if result is not ours and (ratio := speedup(ours, result)):
            ratios[name] = ratio
        rows.add_row(
            name,
            microseconds(result) if suite.per_call else rate(workload.steps, result),
            _spread(result),
            times(ratios.get(name)),
            f"{result.peak_rss / 2**20:,.0f} MiB" if result.peak_rss else "",
        )
    console.print(f"\n{suite_name} {workload.name}{_describe(workload)}", style="bold")
    console.print(rows)
    console.print(_verdict(suite, workload, ratios))
    if suite.flops and ours.median and sgemm_gflops:
        gflops = workload.flops / ours.median / 1e9
        console.print(f"Networks: {gflops:,.1f} GFLOP/s, {gflops / sgemm_gflops:.0%} of sgemm")
    print_problems(results.items())


def _status(result: Result) -> str:
    return "failed" if result.error else "skipped"


def _spread(result: Result) -> str:
    """The range of the rounds as a share of their median."""
    if result.median is None:
        return ""
    return f"{(max(result.seconds) - min(result.seconds)) / result.median:.0%}"


def _describe(workload: Workload) -> str:
    if not workload.env_id or workload.n_steps == 1:  # no training: the name says it all
        return ""
    parts = [workload.env_id, f"{workload.num_envs} envs x {workload.n_steps} steps"]
    if workload.agents > 1:
        parts.insert(0, f"{workload.agents} agents")
    if workload.batch_size:
        parts.append(f"{workload.n_epochs} epochs x batch {workload.batch_size}")
    if workload.recurrent:
        parts.append(
            f"{workload.recurrent_layers} x {workload.recurrent} {workload.recurrent_size}"
        )
    parts.append(f"{'-'.join(map(str, workload.hidden))} {workload.activation}")
    return ": " + ", ".join(parts)


def _verdict(suite: Suite, workload: Workload, ratios: Mapping[str, float]) -> str:
    fastest = min(ratios, key=ratios.__getitem__, default="")
    text = f"{times(ratios[fastest])} the fastest peer measured ({fastest}). " if fastest else ""
    if workload.target is None:
        return text
    ratio = ratios.get(suite.reference or fastest)
    outcome = "not measured" if ratio is None else "met" if ratio >= workload.target else "missed"
    return f"{text}Target {workload.target:g}x {suite.reference or 'the fastest'}: {outcome}."
