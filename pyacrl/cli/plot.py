"""`pyacrl plot`."""

import io
from collections.abc import Sequence
from pathlib import Path

from pyacrl.cli.arguments import Parser, output_path
from pyacrl.files import write_atomically


def main(arguments: Sequence[str]) -> None:
    parser = Parser("pyacrl plot", description="Draw learning curves, with a band over seeds.")
    parser.add_argument("runs", type=Path, nargs="+", help="run folders, or folders of them")
    parser.add_argument("--out", type=Path, default="curves.png", help="default: %(default)s")
    parser.add_argument(
        "--metric", default="episode_return", help="a column of metrics.csv, or an info key"
    )
    options = parser.parse_args(arguments)
    path = output_path(options.out, (".png", ".svg", ".pdf"))
    from pyacrl.runs import curves

    picture, groups = io.BytesIO(), curves.find_groups(options.runs, options.metric)
    curves.draw(groups, options.metric).savefig(picture, format=path.suffix[1:].lower())
    write_atomically(path, picture.getvalue())
    print(f"Wrote {path}")
