"""The `pyacrl` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence

_COMMANDS = {
    "train": "train an agent and evaluate it",
    "envs": "list the native envs and their presets",
    "new-env": "start a C++ env of your own",
    "info": "show the instruction set, the threads and CUDA",
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser("pyacrl", description="On-policy actor-critic training.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    # Each command parses its own options, so that only the one in use is imported.
    command = parser.parse_args(arguments[:1]).command.replace("-", "_")
    try:
        importlib.import_module(f"{__name__}.{command}").main(arguments[1:])
    except KeyboardInterrupt:
        print("pyacrl: interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        if not _is_explained(error):
            raise
        message = " ".join([*str(error).split(), *getattr(error, "__notes__", [])])
        print(f"pyacrl: error: {message}", file=sys.stderr)
        return 2
    return 0


def _is_explained(error: Exception) -> bool:
    """Whether the message says enough: these are the kinds that bad input raises."""
    from_gymnasium = type(error).__module__ == "gymnasium.error"
    kinds = ValueError | TypeError | RuntimeError | MemoryError | ImportError
    return from_gymnasium or isinstance(error, kinds)
