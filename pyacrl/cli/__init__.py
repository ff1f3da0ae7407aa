"""The `pyacrl` command."""

import importlib
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from pyacrl.cli.arguments import Parser

_COMMANDS = {
    "train": "train an agent and evaluate it",
    "sweep": "tune settings for an env",
    "eval": "score a saved agent, or a folder of seeds",
    "record": "film a saved agent as a GIF or an MP4",
    "plot": "draw the learning curves of runs",
    "export": "write a saved agent's policy as ONNX",
    "envs": "list the native envs and their presets",
    "new-env": "start a C++ env of your own",
    "info": "show the instruction set, the threads and CUDA",
}
_LIBRARIES = ("pyacrl", "torch", "numpy", "gymnasium")  # even when run from a checkout


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = Parser("pyacrl", description="On-policy actor-critic training.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    try:
        # Each command parses its own options, so that only the one in use is imported.
        command = parser.parse_args(arguments[:1]).command.replace("-", "_")
        importlib.import_module(f"{__name__}.{command}").main(arguments[1:])
    except KeyboardInterrupt as stop:
        print(f"pyacrl: {getattr(stop, 'message', 'interrupted')}", file=sys.stderr)
        return getattr(stop, "status", 130)
    except BrokenPipeError:  # as in `pyacrl envs | head`
        return 141
    except Exception as error:
        if not _is_explained(error):
            raise
        text = str(error)
        if isinstance(error, OSError) and error.filename is not None:
            text = f"{error.filename}: {error.strerror}"
        message = " ".join([*text.split(), *getattr(error, "__notes__", []), *_own_line(error)])
        print(f"pyacrl: error: {message}", file=sys.stderr)
        return 2
    return 0


def _own_line(error: Exception) -> list[str]:
    """Where the error last passed through the user's own code, such as an env's, if it did."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        path, module = Path(frame.f_code.co_filename), str(frame.f_globals.get("__name__"))
        is_known = module.partition(".")[0] in _LIBRARIES or not path.is_absolute()
        if not (is_known or _is_installed(path) or _is_installed(path.resolve())):
            return [f"({path}, line {line})"]
    return []


def _is_installed(path: Path) -> bool:
    """In the standard library, in any folder of packages, or listed by a package beside it."""
    standard = Path(os.__file__).resolve().parent
    for folder in path.parents:
        if folder == standard or folder.name in ("site-packages", "dist-packages"):
            return True
        entry = os.fsencode(f"\n{path.relative_to(folder)},")
        if any(entry in b"\n" + each.read_bytes() for each in folder.glob("*.dist-info/RECORD")):
            return True
    return False


def _is_explained(error: Exception) -> bool:
    """Whether the message says enough: these are the kinds that bad input raises."""
    from_gymnasium = type(error).__module__ == "gymnasium.error"
    kinds = ValueError | TypeError | RuntimeError | MemoryError | ImportError | OSError
    return from_gymnasium or isinstance(error, kinds)
