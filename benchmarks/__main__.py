"""Measure pyacrl beside its peers, record the results, and write them into the docs."""

import argparse
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import machine, pages, results
from benchmarks.results import ResultsError
from benchmarks.suite import IncompleteError, Suite, all_suites
from benchmarks.timing import NotInstalledError


def say(*words: object) -> None:
    print(*words, file=sys.stderr, flush=True)


def parse(argv: Sequence[str] | None, suites: Mapping[str, Suite]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help="suites or groups of them (default: speed)")
    add("--rows", nargs="+", metavar="NAME", help="only these rows; * matches any text")
    add("--resume", action="store_true", help="only the rows that are not yet recorded whole")
    add("--results", type=Path, metavar="FILE", help="in place of the project's results files")
    add = (
        parser.add_argument_group("in place of measuring")
        .add_mutually_exclusive_group()
        .add_argument
    )
    add("--list", action="store_true", help="list the suites, or the rows of those named")
    add("--show", action="store_true", help="print the recorded tables")
    add("--merge", type=Path, metavar="FILE", help="take in the rows of another results file")
    add("--docs", action="store_true", help="write the results into the pages and charts")
    add("--check", action="store_true", help="fail if a page or a chart differs from the results")
    options = {each.name: each for suite in suites.values() for each in suite.options}
    group = parser.add_argument_group("options of some suites")
    for name, option in options.items():
        group.add_argument(_flag(name), type=_type_of(option.default), help=option.help)
    args = parser.parse_args(argv)

    takes_all = args.list or args.merge or args.docs or args.check
    words = args.suites or ([*suites] if takes_all else ["speed"])
    if unknown := set(words) - {*suites, *(suite.group for suite in suites.values())}:
        parser.error(f"no suite {', '.join(sorted(unknown))}; see --list")
    if (args.docs or args.check) and (args.suites or args.rows):
        parser.error("--docs and --check take no suites or rows: they cover all")
    chosen = {s.name: s for w in words for s in suites.values() if w in (s.name, s.group)}
    args.chosen = sorted(chosen.values(), key=lambda suite: not suite.rows)  # summaries go last
    for pattern in args.rows or ():
        if not any(_matches(row, [pattern]) for suite in args.chosen for row in suite.rows):
            parser.error(f"no row {pattern}; see --list {' '.join(words)}")
    taken = {option.name for suite in args.chosen for option in suite.options}
    if idle := [name for name in options if getattr(args, name) is not None and name not in taken]:
        parser.error(f"{_flag(idle[0])} means nothing to {', '.join(words)}")
    if args.merge and not args.merge.is_file():
        parser.error(f"--merge: there is no file {args.merge}")
    return args


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _type_of(default: Any) -> Callable[[str], Any]:
    def positive(word: str) -> Any:
        if not 0 < (value := type(default)(word)) < float("inf"):
            raise ValueError(word)
        return value

    positive.__name__ = f"positive {type(default).__name__}"  # argparse's error names it
    return positive if isinstance(default, int | float) else type(default)


def _matches(row: str, patterns: Sequence[str] | None) -> bool:
    return not patterns or any(row == each or fnmatchcase(row, each) for each in patterns)


def measure(suite: Suite, args: argparse.Namespace, path: Path) -> list[tuple[str, bool]]:
    """Records each row as it ends. Returns what is amiss, and whether each is a failure."""
    old = results.read(path).get(suite.name, {}).get("rows", {})
    whole = {name for name, row in old.items() if args.resume and "lacks" not in row}
    names = [name for name in suite.rows if _matches(name, args.rows) and name not in whole]
    if not names:
        return []
    given = {name: value for name, value in vars(args).items() if value is not None}
    options = argparse.Namespace(**{o.name: given.get(o.name, o.default) for o in suite.options})
    run, facts = machine.facts(*suite.packages), suite.facts(options)
    run |= facts | {"versions": run["versions"] | facts.get("versions", {})}
    run["options"] = {o.name: getattr(options, o.name) for o in suite.options if o.is_recorded}
    stamp, problems = {"run": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())}, []
    with suite.around():
        for name in names:
            start, title, row = time.perf_counter(), f"{suite.name} {name}", None
            try:
                row = suite.rows[name](options)
            except IncompleteError as error:
                row = error.row | {"lacks": str(error)}
                problems.append((f"{title} lacks {error}", error.is_failure))
            except NotInstalledError as error:
                problems.append((f"{title} is skipped: {error} is not installed", False))
            except Exception:
                traceback.print_exc()
                problems.append((f"{title} failed", True))
            if row and not results.add(path, suite.name, [*suite.rows], name, stamp | row, run):
                problems.append((f"{title} keeps its earlier figures; the new are {row}", False))
            say(f"{title}: {time.perf_counter() - start:.1f} s")
    return problems


def merge(source: Path, args: argparse.Namespace, path_of: Callable[[Suite], Path]) -> None:
    saved = results.read(source)
    for suite in (each for each in args.chosen if each.name in saved):
        for name, row in saved[suite.name]["rows"].items():
            if name in suite.rows and _matches(name, args.rows):
                run = saved[suite.name]["runs"][row["run"]]
                is_new = results.add(path_of(suite), suite.name, [*suite.rows], name, row, run)
                say(f"{suite.name} {name}: {'merged' if is_new else 'the whole row is kept'}")


def show(suite: Suite, recorded: Mapping[str, results.Record]) -> None:
    """A suite's first view is the one for the terminal."""
    if suite.views and (recorded[suite.name] or not suite.rows):
        view = next(iter(suite.views.values()))
        print(f"\n## {suite.name}\n\n{view(recorded[suite.name])}", flush=True)


def run(args: argparse.Namespace, suites: Mapping[str, Suite], root: Path) -> int:
    def path_of(suite: Suite) -> Path:
        return args.results or root / "benchmarks" / suite.file

    recorded = partial(pages.records, suites, path_of)
    before = recorded()  # a file that cannot be read is refused before any time is spent
    if args.list:
        for suite in args.chosen:
            print(f"{suite.name:18} {suite.group:8} {suite.about}")
            print(*(f"    {row}\n" for row in suite.rows if args.suites), sep="", end="")
    elif args.merge:
        merge(args.merge, args, path_of)
    elif args.docs or args.check:
        stale = list(pages.stale(root, suites, before))
        for path, update in stale:
            if args.docs:
                update()
            state = "is updated" if args.docs else "differs from the results; run with --docs"
            say(path.relative_to(root), state)
        return int(args.check and bool(stale))
    elif args.show:
        for suite in args.chosen:
            show(suite, before)
    else:
        problems = []
        for suite in args.chosen:
            try:
                problems += measure(suite, args, path_of(suite))
                show(suite, recorded())
            except NotInstalledError as error:
                problems.append((f"{suite.name} is skipped: {error} is not installed", False))
            except Exception:  # the other suites must still run
                traceback.print_exc()
                problems.append((f"{suite.name} failed", True))
        for problem, _ in problems:
            say(problem)
        return int(any(is_failure for _, is_failure in problems))
    return 0


def main(
    argv: Sequence[str] | None = None,
    suites: Mapping[str, Suite] | None = None,
    root: Path = machine.ROOT,
) -> int:
    suites = suites or all_suites()
    try:
        return run(parse(argv, suites), suites, root)
    except ResultsError as error:
        say(f"error: {error}")
        return 1


if __name__ == "__main__":
    sys.exit(main())
