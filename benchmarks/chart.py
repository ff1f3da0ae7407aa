"""Draws the README's speed chart from the JSON of `python -m benchmarks ppo --json FILE`."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

COLOURS = {"pyacrl": "#1f77b4", "rejax": "#ff7f0e", "Stable-Baselines3": "#7f7f7f"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("--out", type=Path, default=Path("docs/images/speed.png"))
    args = parser.parse_args()
    record = json.loads(args.json.read_text())
    workloads = [each for each in record["workloads"] if each["suite"] == "ppo"]

    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for place, (name, colour) in enumerate(COLOURS.items()):
        rates = [w["num_envs"] * w["n_steps"] / w["results"][name]["median"] for w in workloads]
        rows = [row + 0.27 * (place - 1) for row in range(len(workloads))]
        bars = axes.barh(rows, [rate / 1e3 for rate in rates], 0.25, color=colour, label=name)
        axes.bar_label(bars, [f"{rate / 1e3:,.{int(rate < 1e4)}f}k" for rate in rates], padding=3)
    labels = [f"{w['name']}\n{w['env_id'].partition('-')[0]} x {w['num_envs']}" for w in workloads]
    axes.set_yticks(range(len(workloads)), labels)
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.xaxis.set_visible(False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.set_title(f"PPO, env steps a second with training, on {record['cores']} cores", loc="left")
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(args.out, dpi=130)


if __name__ == "__main__":
    main()
