"""Builds and installs an env's project."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pyacrl


def pip_install(project, site, instruction_set, cuda):
    """Fetches the build's requirements as a user's pip does, unless they are installed."""
    options = {"PYACRL_INSTRUCTION_SETS": instruction_set, "PYACRL_CUDA": "ON" if cuda else "OFF"}
    is_offline = all(map(find_spec, ("scikit_build_core", "pythran")))
    command = f"-m pip install -q {'--no-index --no-build-isolation' * is_offline} --target"
    defines = [f"-Ccmake.define.{name}={value}" for name, value in options.items()]
    paths = [os.path.dirname(pyacrl.__path__[0]), os.environ.get("PYTHONPATH", "")]
    subprocess.run(
        [sys.executable, *command.split(), site, project, *defines],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths), "CXXFLAGS": "-Wall -Werror"},
        check=True,
    )
