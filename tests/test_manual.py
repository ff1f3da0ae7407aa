"""The manual's generated parts: the reference, the table of settings and the build's hooks."""

import dataclasses
import functools
import importlib
import inspect
import re
from pathlib import Path

import griffe
import pytest
import yaml
from mkdocs.commands.build import build
from mkdocs.config import load_config
from mkdocs.exceptions import Abort

import pyacrl
from pyacrl.cli import train_options
from pyacrl.config import CONFIGS

ROOT = Path(__file__).parents[1]
MODULES = ["pyacrl", "pyacrl.envs", "pyacrl.sb3"]  # which have an __all__
WHOLE_MODULES = ["pyacrl.losses", "pyacrl.envs.planning", "pyacrl.cleanrl"]
# Other classes have members that only pyacrl calls, so the reference picks from theirs.
WHOLE_CLASSES = ["pyacrl.Agent", "pyacrl.FrozenPolicy", "pyacrl.Metrics", "pyacrl.Population"]
INTERNAL = {"Moments", "descends_actor", "from_checkpoint", "own_code", "say", "trainer_class"}


@pytest.fixture(scope="module")
def package():
    return griffe.load("pyacrl", search_paths=[ROOT])


@pytest.fixture(scope="module")
def listed(package):
    """Each object that the reference shows, by the path of its definition."""
    found = {}
    for page in (ROOT / "docs" / "reference").glob("*.md"):
        for name, block in re.findall(r"^::: (\S+)\n((?: .*\n)*)", page.read_text("utf-8"), re.M):
            shown = package[name.removeprefix("pyacrl.")]
            options = (yaml.safe_load(block) or {}).get("options", {})
            members = options.get(
                "members",
                [k for k, x in shown.all_members.items() if x.docstring]
                if shown.is_class
                else shown.members,
            )
            picked = [shown.all_members[each] for each in members or () if each[0] != "_"]
            if shown.is_module:
                picked = [x for x in picked if not x.is_alias and not x.is_attribute]
            heading = [shown] if options.get("show_root_heading", True) else []
            found |= {each.canonical_path: each for each in [*heading, *picked]}
    return found


def public_names():
    yield "pyacrl.sb3.maskable.MaskablePPO"  # which needs sb3-contrib, and so is not in __all__
    for module in map(importlib.import_module, MODULES):
        yield from (f"{module.__name__}.{name}" for name in module.__all__)
    for module in map(importlib.import_module, WHOLE_MODULES):
        own = [k for k, x in vars(module).items() if inspect.getmodule(x) is module]
        yield from (f"{module.__name__}.{name}" for name in own)
    for name in WHOLE_CLASSES:
        kinds = getattr(pyacrl, name.removeprefix("pyacrl.")).__mro__
        own = [vars(kind) for kind in kinds if kind.__module__.startswith("pyacrl.")]
        yield from (f"{name}.{member}" for members in own for member in members)
    for page in (ROOT / "docs").rglob("*.md"):
        for module, names in re.findall(
            r"^from (pyacrl\S*) import ([\w, ]+)", page.read_text("utf-8"), re.M
        ):
            yield from (f"{module}.{name.split()[0]}" for name in names.split(","))


def test_the_reference_has_every_public_name(package, listed):
    names = {
        x
        for x in public_names()
        if (last := x.rpartition(".")[2])[0] != "_" and last not in INTERNAL
    }
    names -= {"pyacrl.sb3.MaskablePPO"}
    assert len(names) > 100
    missing = [x for x in names if package[x.removeprefix("pyacrl.")].canonical_path not in listed]
    assert not missing, "give these a docstring, and list them in docs/reference/"


def test_all_in_the_reference_has_a_docstring(listed):
    assert not [path for path, shown in listed.items() if not shown.docstring]


def test_the_table_of_settings_is_current(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from scripts.manual import settings_page

    page = settings_page.PAGE.read_text("utf-8")
    assert page == settings_page.updated(page), "run python -m scripts.manual.settings_page"


@pytest.mark.parametrize("algorithm", CONFIGS)
def test_the_table_has_each_setting_with_an_option_that_the_command_takes(algorithm, capsys):
    page = (ROOT / "docs" / "settings.md").read_text("utf-8")
    rows = re.findall(r"^\| `(\w+)`<br>`(\S+)` \|.*?\|.*?\| (.*?) \|", page, re.M)
    own = {
        name: option
        for name, option, users in rows
        if re.search(rf"all|\b{algorithm}\b", users.lower())
    }
    assert own.keys() == {field.name for field in dataclasses.fields(CONFIGS[algorithm])}
    with pytest.raises(SystemExit):
        train_options.parse(["--algo", algorithm, "--help"])
    assert {*own.values()} <= {*re.findall(r"--[\w-]+", capsys.readouterr().out)}


def build_site(folder, files):
    """With the manual's own hooks and checks, and a plain theme."""
    settings = yaml.safe_load((ROOT / "mkdocs.yml").read_text("utf-8"))
    kept = {
        name: settings[name]
        for name in ("strict", "validation", "markdown_extensions", "use_directory_urls")
    }
    kept |= {"site_name": "x", "plugins": [], "hooks": [str(ROOT / x) for x in settings["hooks"]]}
    kept |= {"theme": {"name": None, "custom_dir": "theme"}}
    for name, text in (
        files | {"mkdocs.yml": yaml.dump(kept), "theme/main.html": "{{ page.content }}"}
    ).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8")
    build(load_config(str(folder / "mkdocs.yml")))
    return lambda name: (folder / "site" / name).read_text("utf-8")


def test_links_out_of_the_docs_lead_to_pages_that_show_those_files(tmp_path):
    page = build_site(
        tmp_path,
        {
            "docs/index.md": "# Top\n`[no](../NEWS.md)`",
            "docs/deep/a.md": "[code](../../examples/a.py) [news](../../NEWS.md#one) $x < 2$",
            "examples/a.py": "'''\n```\n<b>[text](gone.md)\n'''",
            "NEWS.md": "# One\n[back](docs/index.md#top) [terms](LICENSE)",
            "LICENSE": "Free",
            "docs/reference/commands.md": "# Commands",
        },
    )
    links = functools.partial(re.findall, 'href="([^#].*?)"')
    assert links(page("deep/a.html")) == ["../source/examples/a.py.html", "../source/NEWS.html#one"]
    assert links(page("source/NEWS.html")) == ["../index.html#top", "LICENSE.html"]
    assert "[no](../NEWS.md)" in page("index.html")
    assert "&lt;b&gt;[text](gone.md)" in page("source/examples/a.py.html")
    assert re.search("<math.*<mi>x</mi><mo>&#x0003C;</mo><mn>2</mn>", page("deep/a.html"))
    assert "--final-seeds" in page("reference/commands.html").partition('id="pyacrl-sweep"')[2]


@pytest.mark.parametrize(
    "text", ["[a](../gone.py)", "[a](gone.md)", "[a](#gone)", "![a](https://example.com/a.png)"]
)
def test_a_broken_link_or_a_remote_picture_fails_the_build(tmp_path, text):
    with pytest.raises(Abort, match="1 warnings"):
        build_site(tmp_path, {"docs/index.md": text})
