"""Gives a page under source/ to each file outside docs/ that the manual links to.

So `../examples/rlhf.py` leads to that example in the repository and on the site alike. A link to a
file that does not exist is left as it is, for MkDocs to report.
"""

import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_CODE_OR_LINK = re.compile(r"(?s:(`+).*?\1)|\]\((?P<path>[^)#:\s]+)(?P<anchor>#[^)\s]*)?\)")
_LANGUAGES = {".h": "cpp", ".cpp": "cpp", ".py": "py", ".toml": "toml", ".json": "json"}
_UNSEARCHED = "---\nsearch:\n  exclude: true\n---\n"


def on_files(files: Files, config: MkDocsConfig, **_: Any) -> Files:
    root = Path(config.docs_dir).parent
    pending = [(f"docs/{page.src_uri}", page) for page in files.documentation_pages()]
    for origin, page in pending:  # which grows
        for path in _targets(page.content_string, origin, root):
            if _uri(path) not in files.src_uris:
                shown = File.generated(config, _uri(path), content=_page(path, root))
                files.append(shown)
                pending.append((path, shown))
        page.content_string = _relinked(page.content_string, origin, root)
    return files


def _targets(text: str, origin: str, root: Path) -> Iterator[str]:
    for found in _CODE_OR_LINK.finditer(text):
        if (path := _resolved(found, origin, root)) and not path.startswith("docs/"):
            yield path


def _relinked(text: str, origin: str, root: Path) -> str:
    def relink(found: re.Match[str]) -> str:
        if (path := _resolved(found, origin, root)) is None:
            return found[0]
        relative = posixpath.relpath(_uri(path), posixpath.dirname(_uri(origin)) or ".")
        return f"]({relative}{found['anchor'] or ''})"

    return _CODE_OR_LINK.sub(relink, text)


def _resolved(link: re.Match[str], origin: str, root: Path) -> str | None:
    """From the repository's root, if it is a file there."""
    if link["path"] is None:
        return None
    path = posixpath.normpath(posixpath.join(posixpath.dirname(origin), link["path"]))
    return path if not path.startswith(("../", "/")) and (root / path).is_file() else None


def _uri(path: str) -> str:
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    visible = re.sub(r"(^|/)\.", r"\1", path)  # many a server hides .ci/
    return f"source/{visible.removesuffix('.md')}.md"


def _page(path: str, root: Path) -> str:
    text, suffix = (root / path).read_text("utf-8"), Path(path).suffix
    if suffix == ".md":
        return text
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{_UNSEARCHED}# `{path}`\n\n{fence}{_LANGUAGES.get(suffix, 'text')}\n{text}\n{fence}\n"
