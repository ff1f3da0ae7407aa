"""`pyacrl record`."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from pyacrl import checks
from pyacrl.cli.arguments import add_playing, checkpoint_parser, open_checkpoint, output_path


def main(arguments: Sequence[str]) -> None:
    parser = checkpoint_parser("record", "Film a saved agent.")
    parser.add_argument("--out", type=Path, help="a .gif or .mp4; default: beside the checkpoint")
    add_playing(parser, episodes=1)
    parser.add_argument("--max-steps", type=int, default=1000, help="cut episodes here (1000)")
    parser.add_argument("--fps", type=float, help="env steps a second; default: the env's own")
    options = parser.parse_args(arguments)
    max_steps = checks.integer("--max-steps", options.max_steps)
    fps = None if options.fps is None else checks.number("--fps", options.fps, 0.1, 1000)
    saved = open_checkpoint(options)
    path = output_path(options.out or saved.path_with(".gif"), (".gif", ".mp4"))
    from pyacrl.runs.video import record

    with contextlib.closing(saved.player(options.env, options.episodes)) as agent:
        play = {"seed": options.seed, "deterministic": not options.stochastic}
        result = record(agent, path, options.episodes, max_steps, fps, **play)
    print(f"Wrote {path}: {result.lengths.sum():,} steps, mean return {result.mean:.5g}")
