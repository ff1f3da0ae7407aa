"""`pyacrl export`."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import pyacrl
from pyacrl.cli.arguments import checkpoint_parser, open_checkpoint, output_path


def main(arguments: Sequence[str]) -> None:
    parser = checkpoint_parser("export", "Write a saved agent's greedy policy as ONNX.")
    parser.add_argument("--out", type=Path, help="an .onnx file; default: beside the checkpoint")
    options = parser.parse_args(arguments)
    saved = open_checkpoint(options)
    path = output_path(options.out or saved.path_with(".onnx"), (".onnx",))
    with contextlib.closing(saved.player(saved.stand_in_env)) as agent:
        pyacrl.export_onnx(agent, path)
    print(f"Wrote {path}")
    if "obs_rms" in saved.tree["wrappers"]:
        print("It takes observations as the env's normalising wrapper gives them, not raw ones")
