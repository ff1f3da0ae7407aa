"""What the scripts in examples/ find. Each is imported late, since most of them load torch."""

from importlib import import_module
from typing import Any

from benchmarks import text
from benchmarks.charts import Chart
from benchmarks.results import Record, Row
from benchmarks.suite import Suite
from benchmarks.suites import seeds

SEEDS = range(3)  # the examples' own


def _example(name: str) -> Any:
    return import_module(f"examples.{name}")


def masked_taxi(_: object) -> Row:
    example, ways = _example("masked_taxi"), {"With masks": True, "Without": False}
    scores = {way: [example.score(masks, seed) for seed in SEEDS] for way, masks in ways.items()}
    return {"best": example.best_score(), "scores": scores}


def pixel_catch(_: object) -> Row:
    before, after = zip(*map(_example("pixel_catch").scores, SEEDS), strict=True)
    return {"scores": {"Before training": before, "After": after}}


def rlhf(_: object) -> Row:
    seeds.require("transformers")
    return dict(_example("rlhf").tune())


def by_seed(record: Record, name: str) -> str:
    rows = ((way, *(f"{x:.2f}" for x in xs)) for way, xs in record[name]["scores"].items())
    return text.table(("", *(f"Seed {seed}" for seed in SEEDS)), rows)


def win_rates(record: Record) -> str:
    wins = record["death_overs"]["wins"].items()
    return text.table(("Bowler", "Wins"), ((bowler, f"{share:.1%}") for bowler, share in wins))


def tables(record: Record) -> str:
    found = [by_seed(record, name) for name in ("masked_taxi", "pixel_catch") if name in record]
    return "\n\n".join(found + ([win_rates(record)] if "death_overs" in record else []))


def rlhf_table(record: Record) -> str:
    def cells(result: Row) -> tuple[str, ...]:
        reward, kl = ("{:.2f} ± {:.2f}".format(*result[name]) for name in ("reward", "kl"))
        return reward, kl, f"`{result['sample'].replace('`', chr(39))}`"  # a model wrote it

    rows = ((when.title(), *cells(record["rlhf"][when])) for when in ("before", "after"))
    return text.table(("", "Reward", "KL, nats a reply", "A sample"), rows)


def draw(figure: Any, data: tuple[str, Any]) -> None:
    _example(data[0]).draw(figure, data[1])


_DRAWN = {"death_overs": "matches", "estimator_variance": "critics", "step_size": "panels"}
SUITES = [
    Suite(
        "scores-examples",
        "masked Taxi, Catch, cricket, the variance of estimators, and step sizes",
        {
            "masked_taxi": masked_taxi,
            "pixel_catch": pixel_catch,
            "death_overs": lambda _: _example("death_overs").measure(),
            "estimator_variance": lambda _: {"critics": _example("estimator_variance").measure()},
            "step_size": lambda _: {"panels": _example("step_size").measure()},
        },
        {
            "tables": tables,
            "seeds": by_seed,
            "best-taxi": lambda record: f"{record['masked_taxi']['best']:.2f}",
            "wins": win_rates,
            "critic-error": lambda record: f"{record['death_overs']['critic_error']:.3f}",
        },
        {
            f"{name}.png": lambda record, n=name, k=key: Chart(draw, (n, record[n][k]))  # type: ignore[misc]
            for name, key in _DRAWN.items()
        },
        group="scores",
    ),
    Suite(
        "scores-rlhf",
        "a language model before and after token-level PPO",
        {"rlhf": rlhf},
        {"table": rlhf_table},
        group="scores",
        packages=("transformers",),
    ),
]
