"""Fails a strict build if a page would load anything from another host."""

import logging
import re
from typing import Any

from mkdocs.structure.pages import Page

logger = logging.getLogger("mkdocs.hooks")

_REMOTE = re.compile(r"""<(?:link\b[^>]*\bhref|\w+\b[^>]*\bsrc)=["']?((?:https?:)?//[^"'\s>]*)""")


def on_post_page(output: str, page: Page, **_: Any) -> None:
    for address in _REMOTE.findall(output):
        logger.warning("%s loads %s from another host", page.file.src_uri, address)
    if "```mermaid" in (page.markdown or ""):
        logger.warning("%s has a Mermaid diagram, which needs a remote script", page.file.src_uri)
