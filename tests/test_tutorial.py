"""Follows docs/tutorial.md in an empty folder: saves its files and runs its commands."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from pyacrl import cli

PAGE = Path(__file__).parents[1] / "docs" / "tutorial.md"
STEP = re.compile(r'^```(?:py title="(.*?)"|sh)\n(.*?)^```$', re.MULTILINE | re.DOTALL)
SMALLER = {
    "--total-steps 1e6": "--total-steps 5e4",
    "--total-steps 2e4": "--total-steps 1024",
    "--eval-episodes 2000": "--eval-episodes 10",
    "--trials 30": "--trials 2 --seeds 1 --final-seeds 2 --jobs 1",
    "--seeds 10": "--seeds 2",
}


@pytest.fixture
def empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # as `python FILE` does
    yield
    sys.modules.pop("flight", None)


def follow(page, capsys):
    """What each command printed, by its words."""
    printed = {}
    for file, text in STEP.findall(page):
        if file:
            Path(file).write_text(text, "utf-8")
            continue
        for command in text.replace("\\\n", "").splitlines():
            match shlex.split(command):
                case ["pyacrl", *arguments]:
                    assert cli.main(arguments) == 0, capsys.readouterr().err
                case ["python", script]:
                    runpy.run_path(script, run_name="__main__")
                case words:
                    assert words[:2] == ["pip", "install"]
            printed[command] = capsys.readouterr().out
    return printed


def test_the_tutorial_s_agents_beat_its_baseline(empty_folder, capsys):
    page = PAGE.read_text("utf-8")
    for full, small in SMALLER.items():
        assert full in page
        page = page.replace(full, small)
    printed = follow(page, capsys)

    fixed = re.findall(r"earns ([\d,]+)", printed["python baseline.py"])
    baseline = max(int(each.replace(",", "")) for each in fixed)
    assert f"The best fixed fare earns {baseline:,}" in page
    scored = [text for command, text in printed.items() if command.startswith("pyacrl eval")]
    scores = [re.search(r"episodes: ([\d.]+)", text)[1] for text in scored]
    scores += re.findall(r"mean=([\d.]+)", printed["python train.py"])
    assert len(scores) == 3
    assert all(float(score) > 1.05 * baseline for score in scores)

    quiet, popular, empty, full = map(int, re.findall(r"charge (\d+)", printed["python quote.py"]))
    assert quiet < popular and empty < full
    assert Path("curves.png").stat().st_size
