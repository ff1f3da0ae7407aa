"""The examples of masks, memory and pixels run as they stand, for one rollout."""

import math
import runpy
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("name", "options", "lines"),
    [
        ("masked_taxi", [], 3),
        ("recurrent_cartpole", ["--policies", "lstm", "mlp"], 2),
        ("pixel_catch", [], 1),
    ],
)
def test_an_example_prints_its_scores(name, options, lines, monkeypatch, capsys):
    path = str(Path(__file__).parents[1] / "examples" / f"{name}.py")
    monkeypatch.setattr("sys.argv", [path, "--seeds", "0", "--steps", "1", *options])
    runpy.run_path(path, run_name="__main__")
    scores = [line.split(": ")[1].split()[0] for line in capsys.readouterr().out.splitlines()]
    assert [math.isfinite(float(score)) for score in scores] == [True] * lines
