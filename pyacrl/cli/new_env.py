"""`pyacrl new-env`."""

import argparse
import re
import shlex
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import gymnasium

from pyacrl.envs import native_envs
from pyacrl.envs.native.plugins import cmake_dir


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("pyacrl new-env", description="Start a C++ env of your own.")
    wanted = parser.add_mutually_exclusive_group(required=True)
    wanted.add_argument("name", nargs="?", help="such as Docking, or Docking-v2")
    wanted.add_argument("--cmake-dir", action="store_true", help="print where the CMake config is")
    parser.add_argument("--out", type=Path, help="the project's folder (default: the name)")
    parser.add_argument(
        "--host",
        action="store_true",
        help="for any kind of state, tables, masks and infos, without SIMD or CUDA",
    )
    options = parser.parse_args(arguments)
    if options.cmake_dir:
        print(cmake_dir())
        return

    parts = re.fullmatch(
        r"([A-Za-z][A-Za-z0-9]*(?:_[A-Za-z0-9]+)*)(-v(?:0|[1-9][0-9]*))?", options.name
    )
    if not parts:
        raise ValueError(f"the name must be like Docking, my_env or Maze2-v1, not {options.name!r}")
    env_id = parts[1] + (parts[2] or "-v0")
    if env_id in native_envs() or env_id in gymnasium.registry:
        raise ValueError(f"there is already an env called {env_id}")
    folder = options.out or Path(options.name)
    try:
        _write_project(folder, env_id, options.host)
    except OSError as error:
        raise ValueError(f"cannot write {folder}: {error.strerror}") from None
    print(f"Wrote {env_id}; its dynamics are in {folder / 'env.h'}. Next:")
    print(f"  pip install {shlex.quote(str(folder.absolute()))}\n  pyacrl train {env_id}")


def _write_project(folder: Path, env_id: str, is_host: bool) -> None:
    package = f"pyacrl_env_{env_id.lower().replace('-', '_')}"
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise ValueError(f"{folder} is not empty; choose another folder with --out")
    template = resources.files("pyacrl.envs.native") / "template"
    sources = {
        "env.h": "host_env.h" if is_host else "env.h",
        "CMakeLists.txt": "CMakeLists.txt",
        "pyproject.toml": "pyproject.toml.in",
    }
    add_env = "pyacrl_add_host_env" if is_host else "pyacrl_add_env"
    try:
        for name, source in sources.items():
            text = (template / source).read_text().replace("@ADD_ENV@", add_env)
            (folder / name).write_text(text.replace("@ID@", env_id).replace("@PACKAGE@", package))
    except OSError:  # so that the command can be repeated
        for path in list(folder.iterdir()):
            path.unlink()
        raise
