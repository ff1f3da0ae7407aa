"""Runs the python blocks of the README and the docs: a page's in order, in one namespace."""

import re
import textwrap
from pathlib import Path

import gymnasium
import pytest
import torch

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^ *```python\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def run_page(page):
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start(1))  # so that errors give the page's line
        exec(compile(padding + textwrap.dedent(block[1]), page, "exec"), namespace)


@pytest.fixture
def sandbox(monkeypatch, tmp_path):
    """An empty folder. What a page registers or sets does not reach other tests."""
    monkeypatch.chdir(tmp_path)
    registered, threads = set(gymnasium.registry), torch.get_num_threads()
    with torch.random.fork_rng(devices=[]):
        yield
    torch.set_num_threads(threads)
    for env_id in gymnasium.registry.keys() - registered:
        if gymnasium.registry[env_id].namespace is None:  # not a package's, registered on import
            del gymnasium.registry[env_id]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```python" in page.read_text("utf-8")],
    ids=lambda page: page.relative_to(ROOT).as_posix(),
)
def test_a_page_s_code_runs(page, sandbox):
    text = page.read_text("utf-8")
    assert len(BLOCK.findall(text)) == text.count("```python")
    run_page(page)


def test_a_failing_block_is_reported_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nx = 0\n```\n```py\nnot run\n```\n- a\n  ```python\n  1 / x\n  ```\n"
    )
    with pytest.raises(ZeroDivisionError) as caught:
        run_page(page)
    assert caught.traceback[-1].lineno + 1 == 9
