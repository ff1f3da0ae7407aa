"""Ends the reference of the commands with what each one's `--help` prints."""

import contextlib
import io
import os
import re
from typing import Any
from unittest import mock

from mkdocs.structure.pages import Page

from pyacrl import cli

_PAGE = "reference/commands.md"


def help_of(*command: str) -> str:
    printed, terminal = io.StringIO(), {"COLUMNS": "96", "NO_COLOR": "1"}
    with (
        contextlib.redirect_stdout(printed),
        mock.patch.dict(os.environ, terminal),
        contextlib.suppress(SystemExit),
    ):
        cli.main([*command, "--help"])
    if not printed.getvalue():
        raise RuntimeError(f"pyacrl {' '.join(command)} --help printed nothing")
    return printed.getvalue().strip()


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    if page.file.src_uri != _PAGE:
        return markdown
    overview = help_of()
    sections = [markdown, f"```text\n{overview}\n```"]
    for name in re.findall(r"\{(.*?)\}", overview)[0].split(","):
        sections += [f"## pyacrl {name}", f"```text\n{help_of(name)}\n```"]
    return "\n\n".join(sections)
