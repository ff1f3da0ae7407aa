"""A bar chart of env steps a second: a panel for each workload, a bar for each contender."""

from collections.abc import Mapping, Sequence
from typing import Any

from benchmarks import text
from benchmarks.charts import Chart
from benchmarks.results import Record, Row
from benchmarks.versus import PEERS, value_of

Bar = tuple[str, float, str, bool]  # its name, its length, its label, and whether it is a peer's


def of(row: Row, contenders: Sequence[str], prefix: str = "") -> list[Bar]:
    return [
        (
            prefix * (who not in PEERS) + who,
            1 / row["seconds"][who],
            value_of(row, who),
            who in PEERS,
        )
        for who in contenders
        if who in row["seconds"]
    ]


def chart(subject: str, record: Record, panels: Mapping[str, Sequence[Bar]]) -> Chart:
    where = text.machine(record.runs.values())
    title = (
        f"{subject}: env steps a second, training included\n{where}; each group has its own scale"
    )
    return Chart(_draw, {"title": title, "panels": panels})


def _draw(figure: Any, data: Any) -> None:
    heights = [len(bars) for bars in data["panels"].values()]
    figure.set_size_inches(7.5, 0.6 + 0.36 * len(heights) + 0.21 * sum(heights))
    figure.suptitle(data["title"], x=0.01, ha="left", fontsize=11)
    rows = figure.subplots(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    for axes, (title, bars) in zip(rows, data["panels"].items(), strict=True):
        names, lengths, labels, are_peers = zip(*bars, strict=True)
        colours = ["#9a9a9a" if is_peer else "#1f77b4" for is_peer in are_peers]
        axes.bar_label(axes.barh(names, lengths, color=colours), labels, padding=3, fontsize=9)
        axes.invert_yaxis()
        axes.margins(x=0.1, y=0.02)
        axes.tick_params(length=0, labelsize=9)
        axes.xaxis.set_visible(False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold", pad=3)
