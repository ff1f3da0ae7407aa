"""Writes recorded figures into the Markdown pages, between markers, and draws the charts.

    <!-- figure SUITE VIEW [WORD ...] -->generated<!-- end -->

A marker on a line of its own takes a block, such as a table. Any other is part of a sentence.
"""

import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from benchmarks import results, text
from benchmarks.results import Record, ResultsError
from benchmarks.suite import Suite

# Code is matched only to be passed over, so that a page can explain the markers.
_MARKER = re.compile(
    r"^```.*?^```|`[^`\n]*`"
    r"|(?P<start><!-- *figure (?P<words>[^\n]*?) *-->)"
    r"(?:(?P<old>(?:(?!<!-- *figure ).)*?)<!-- *end *-->)?",
    re.DOTALL | re.MULTILINE,
)
_COMMON_VIEWS: dict[str, Callable[..., str]] = {
    "machine": lambda record: text.machine(record.runs.values()),
    "provenance": lambda record: text.provenance(record.runs.values()),
}


def records(suites: Mapping[str, Suite], path_of: Callable[[Suite], Path]) -> dict[str, Record]:
    files = {path: results.read(path) for path in set(map(path_of, suites.values()))}
    found: dict[str, Record] = {}
    for name, suite in suites.items():
        found[name] = Record(files[path_of(suite)].get(name, {}), found)
    return found


def figure(words: str, suites: Mapping[str, Suite], recorded: Mapping[str, Record]) -> str:
    name, view, *arguments = shlex.split(words)
    if name not in suites:
        raise ResultsError(f"there is no suite {name}")
    views = _COMMON_VIEWS | dict(suites[name].views)
    if view not in views:
        raise ResultsError(f"the views of {name} are {text.listed(views)}")
    if suites[name].rows and not recorded[name]:
        raise ResultsError(f"{name} has no results")
    return views[view](recorded[name], *arguments)


def filled(page: str, render: Callable[[str], str]) -> str:
    newline = "\r\n" if "\r\n" in page else "\n"

    def fill(match: re.Match[str]) -> str:
        if not match["start"]:
            return match[0]
        try:
            if match["old"] is None:
                raise ResultsError("it has no <!-- end -->")
            new, is_block = render(match["words"]), match["old"].startswith(newline)
            begins_line = not page[: match.start()].rpartition("\n")[2].strip("\ufeff ->*")
            if not is_block and (begins_line or "\n" in new):  # GitHub would end the paragraph
                raise ResultsError("put it on a line of its own, or after a word of its sentence")
        except (ResultsError, KeyError, TypeError, ValueError) as error:
            why = error if isinstance(error, ResultsError) else repr(error)
            raise ResultsError(f"{match['start']}: {why}") from error
        new = f"\n\n{new}\n\n" if is_block else new
        return match["start"] + new.replace("\n", newline) + "<!-- end -->"

    return _MARKER.sub(fill, page)


def stale(
    root: Path, suites: Mapping[str, Suite], recorded: Mapping[str, Record]
) -> Iterator[tuple[Path, Callable[[], object]]]:
    """Each page and chart that differs from the results, with the call that brings it in line."""
    for path in [*sorted(root.glob("*.md")), *sorted(root.glob("docs/**/*.md"))]:
        old = path.read_bytes().decode()
        try:
            new = filled(old, partial(figure, suites=suites, recorded=recorded))
        except ResultsError as error:
            raise ResultsError(f"{path.relative_to(root)}: {error}") from error
        if new != old:
            yield path, partial(path.write_bytes, new.encode())
    for name, suite in suites.items():
        for file, make in suite.charts.items() if recorded[name] else ():
            chart, path = make(recorded[name]), root / "docs" / "images" / file
            if not chart.is_in(path):
                yield path, partial(chart.save, path)
