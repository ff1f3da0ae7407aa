"""The benchmarks' harness and results files, and the pages and charts that are made from them."""

import ast
import codecs
import json
import random
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT))  # last, so that an installed pyacrl is still the one under test

from benchmarks import text, timing, versus  # noqa: E402
from benchmarks.__main__ import main  # noqa: E402
from benchmarks.charts import Chart  # noqa: E402
from benchmarks.results import Record  # noqa: E402
from benchmarks.suite import IncompleteError, Option, Suite, all_suites  # noqa: E402
from benchmarks.suites import summary  # noqa: E402
from benchmarks.worker import Worker  # noqa: E402

PAGE = """It is <!-- figure toy value a -->?<!-- end --> fast, not `<!-- figure no such -->`.

<!-- figure toy table -->
<!-- end -->
"""


def draw(figure, data):
    figure.subplots().plot(data)


def toy(name="toy", **rows):
    """A row is a value, or an exception to raise."""

    def measure(value, options):
        if isinstance(value, BaseException):
            raise value
        return {"value": value * options.scale}

    views = {
        "table": lambda r: text.table(["Row", "Value"], ([k, v["value"]] for k, v in r.items())),
        "value": lambda record, row: str(record[row]["value"]),
    }
    charts = {f"{name}.png": lambda record: Chart(draw, [row["value"] for row in record.values()])}
    measures = {row: partial(measure, value) for row, value in rows.items()}
    return {name: Suite(name, "", measures, views, charts, options=[Option("scale", 1, "")])}


@pytest.fixture
def command(tmp_path):
    return lambda suites, *words: main([str(word) for word in words], suites, tmp_path)


@pytest.fixture
def values(tmp_path):
    def read(suite="toy", file="benchmarks/results.json"):
        rows = json.loads((tmp_path / file).read_text())[suite]["rows"]
        return {name: row["value"] for name, row in rows.items()}

    return read


def test_the_docs_show_the_recorded_results(capsys):
    assert main(["--check"]) == 0, capsys.readouterr().err


def test_a_partial_run_keeps_the_other_rows_with_their_own_facts(command, values, tmp_path):
    suites = toy(a=1, b=2) | toy("other", c=3)
    assert command(suites) == 0
    assert command(suites, "toy", "--rows", "a", "--scale", 10) == 0
    assert (values(), values("other")) == ({"a": 10, "b": 2}, {"c": 3})
    saved = json.loads((tmp_path / "benchmarks/results.json").read_text())["toy"]
    runs = [saved["runs"][row["run"]] for row in saved["rows"].values()]
    assert [run["options"] for run in runs] == [{"scale": 10}, {"scale": 1}]
    assert {"date", "commit", "cpu", "cores", "versions"} <= {*runs[0]}


def test_a_failure_or_an_interrupt_loses_nothing(command, values):
    command(toy(a=1, b=2, c=3))
    assert command(toy(a=ValueError(), b=20, c=3) | toy("other", d=4)) == 1
    assert (values(), values("other")) == ({"a": 1, "b": 20, "c": 3}, {"d": 4})
    with pytest.raises(KeyboardInterrupt):
        command(toy(a=100, b=KeyboardInterrupt(), c=300))
    assert values() == {"a": 100, "b": 20, "c": 3}


def test_a_part_of_a_row_never_replaces_a_whole_one_and_is_resumed(command, values):
    part = IncompleteError("a peer", {"value": -1}, is_failure=False)
    command(toy(a=1))
    assert command(toy(a=part, b=part)) == 0
    assert values() == {"a": 1, "b": -1}
    command(toy(a=10, b=20, c=30), "--resume")
    assert values() == {"a": 1, "b": 20, "c": 30}


def test_results_can_go_elsewhere_and_be_merged_later(command, values, tmp_path):
    command(toy(a=1, b=2))
    command(toy(a=10, b=20), "--results", tmp_path / "mine.json", "--rows", "b")
    assert (values(), values(file="mine.json")) == ({"a": 1, "b": 2}, {"b": 20})
    command(toy(a=0, b=0), "--merge", tmp_path / "mine.json")
    assert values() == {"a": 1, "b": 20}


@pytest.mark.parametrize("content", ["my notes", '{"name": "x"}', "[1]"])
def test_a_file_of_another_kind_is_left_alone(command, tmp_path, capsys, content):
    (path := tmp_path / "notes.json").write_text(content)
    assert command(toy(a=1), "--results", path) == 1
    assert "is not a results file" in capsys.readouterr().err
    assert path.read_text() == content


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["tyo"], "no suite tyo"),
        (["--rows", "z*"], "no row z*"),
        (["--scale", "0"], "invalid positive int"),
        (["plain", "--scale", "2"], "--scale means nothing to plain"),
        (["toy", "--docs"], "take no suites"),
    ],
)
def test_a_mistake_in_the_command_is_named(command, capsys, words, message):
    with pytest.raises(SystemExit):
        command(toy(a=1) | {"plain": Suite("plain", "", {}, {})}, *words)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("mark", "newline"), [(b"", "\n"), (codecs.BOM_UTF8, "\r\n")])
def test_the_check_fails_until_pages_and_charts_follow(command, tmp_path, capsys, mark, newline):
    suites, page = toy(a=1, **{"b|c": 2}), tmp_path / "README.md"
    page.write_bytes(mark + PAGE.replace("\n", newline).encode())
    command(suites)
    assert [command(suites, flag) for flag in ("--check", "--docs", "--check")] == [1, 0, 0]
    table = "| Row | Value |\n|---|--:|\n| a | 1 |\n| b\\|c | 2 |"
    expected = PAGE.replace("?", "1").replace("table -->\n", f"table -->\n\n{table}\n\n")
    assert page.read_bytes() == mark + expected.replace("\n", newline).encode()

    page.write_bytes(page.read_bytes().replace(b"-->1<", b"-->9<"))
    assert command(suites, "--check") == 1
    page.unlink()
    assert command(suites, "--check") == 0
    command(suites, "--scale", 2)
    capsys.readouterr()
    assert command(suites, "--check") == 1
    assert "toy.png differs" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("page", "message"),
    [
        ("A <!-- figure toy value a -->1 and <!-- figure toy value a --><!-- end -->", "has no"),
        ("A <!-- figure tyo value a --><!-- end -->", "no suite tyo"),
        ("A <!-- figure toy worth a --><!-- end -->", "the views of toy are"),
        ("A <!-- figure toy value z --><!-- end -->", "'z'"),
        ("<!-- figure toy value a --><!-- end --> is its speed", "after a word"),
        ("A <!-- figure toy table --><!-- end -->", "on a line of its own"),
    ],
)
def test_a_bad_marker_is_named_and_changes_no_page(command, tmp_path, capsys, page, message):
    (tmp_path / "A.md").write_text(PAGE)
    (tmp_path / "B.md").write_text(page)
    command(toy(a=1))
    assert command(toy(a=1), "--docs") == 1
    error = capsys.readouterr().err
    assert "B.md" in error and message in error
    assert [(tmp_path / name).read_text() for name in ("A.md", "B.md")] == [PAGE, page]


def test_a_figure_reads_back_as_its_value():
    scales = {"G": "e9", "M": "e6", "k": "e3", " s": "", " ms": "e-3", " µs": "e-6", ",": ""}
    rng = random.Random(0)
    for value in [999.6, 999_600, 0.9996, *(10 ** rng.uniform(-7, 10) for _ in range(500))]:
        for shown in (text.rate(value), text.duration(value)):
            for unit, exponent in scales.items():
                shown = shown.replace(unit, exponent)
            assert float(shown) == pytest.approx(value, rel=0.0051)
    assert text.rate(999_600) == "1.00M"


def test_contenders_take_turns_each_in_its_fastest_way():
    turns = []

    def costing(name, seconds):
        return lambda: lambda units: turns.append(name) or seconds * units

    def absent():
        raise timing.NotInstalledError("peer")

    ways = {"slow": costing("slow", 0.03), "fast": costing("fast", 0.02), "x": costing("x", 0.04)}
    contenders = {"ours": costing("ours", 0.001), "peer": ways, "no": absent, "bad": lambda: 1 / 0}
    results = timing.compare(contenders, seconds=0.1, repeats=3)
    assert turns[-6:] == ["ours", "fast"] * 3
    with pytest.raises(IncompleteError, match="peer is not installed") as raised:
        versus.recorded(results, {"steps": 100})
    row = raised.value.row
    assert raised.value.is_failure and row["way"] == {"peer": "fast"}
    assert versus.ratio_of(row, "ours", "peer") == pytest.approx(20)
    assert versus.value_of(row, "ours") == "100k"


def test_a_way_that_only_its_trial_made_look_slower_still_counts():
    costs = iter([0.12, 0.12, 0.05, 0.05, 0.05])
    ways = {"steady": lambda: lambda units: 0.1, "late": lambda: lambda units: next(costs)}
    result = timing.compare({"peer": ways}, seconds=0.1, repeats=3)["peer"]
    assert (result.way, result.median) == ("late", 0.05)


def test_a_job_that_overshoots_is_charged_for_what_was_asked(monkeypatch):
    monkeypatch.setattr(timing.time, "perf_counter", iter([0.0, 6.0] * 2).__next__)
    assert timing.wall_clock(lambda units: timing.Done(3))(2) == 4
    assert timing.wall_clock(lambda units: 3.0)(2) == 6  # as a trainer returns its score


def test_a_row_survives_the_death_of_one_contender(command, tmp_path, capsys):
    fine = versus.way("processes.python", "-S", "-c", "")
    dies = versus.way("processes.python", "-S", "-c", "raise SystemExit('out of cheese')")
    cases = {
        name: versus.Case({"Row": name}, {"pyacrl": fine, "Peer": peer})
        for name, peer in (("a", dies), ("b", fine))
    }
    suite = versus.Comparison("real", "", cases, {}).suite()
    assert command({"real": suite}, "--seconds", 0.001, "--repeats", 1) == 1
    assert "out of cheese" in capsys.readouterr().err
    rows = json.loads((tmp_path / "benchmarks/results.json").read_text())["real"]["rows"]
    assert [[*row["seconds"]] for row in rows.values()] == [["pyacrl"], ["pyacrl", "Peer"]]


def test_a_workers_peak_memory_follows_its_work():
    from benchmarks.workloads import Workload

    with closing(Worker()) as worker:
        for count in (1, 32_768):  # the first loads the libraries
            worker.ask("forget_peak_memory")
            before = worker.ask("peak_memory")
            worker.set_up(versus.way("with_pyacrl.gae", Workload("", "", count, 128)))(1)
        # Two float32 arrays go in and two come out, beside the flags.
        assert 17 <= (worker.ask("peak_memory") - before) / (128 * count) < 25


def test_every_way_names_a_function_that_exists():
    comparisons = (each for module in summary.MODULES for each in module.COMPARISONS)
    cases = [case for each in comparisons for case in each.cases.values()]
    contenders = [ways for case in cases for ways in (case.contenders | case.once).values()]
    setups = {way.setup for ways in contenders for way in versus._named(ways).values()}
    assert len(setups) > 20
    for module, function in (setup.split(".") for setup in setups):
        tree = ast.parse((ROOT / "benchmarks" / "contenders" / f"{module}.py").read_text())
        assert function in {getattr(node, "name", None) for node in tree.body}, module


def test_the_summary_lists_each_row_that_a_peer_wins_and_each_missed_goal():
    def row(ours, envpool, gymnasium):
        return {"steps": 8, "seconds": {"pyacrl": ours, "EnvPool": envpool, "Gymnasium": gymnasium}}

    rows = {"cartpole-8": row(1, 11, 12), "pendulum-8": row(1, 9, 30), "acrobot-8": row(2, 50, 1)}
    records = {}
    for name in all_suites():
        records[name] = Record({"rows": rows} if name == "step" else {}, records)
    views = summary.SUITES[0].views
    _, _, lost = views["peer-wins"](records["summary"]).splitlines()
    assert lost.endswith(f"| Acrobot, 8 | 4.00 | 8.00 | Gymnasium | 0.50{text.TIMES} |")
    missed = views["missed-goals"](records["summary"])
    assert "Of 3 goals, 1 are met" in missed and "Pendulum" in missed and "CartPole" not in missed
