"""Which back ends a project gets when the nvcc at hand cannot build pyacrl."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")

PACKAGE = Path(__file__).parent.parent / "csrc" / "cmake"
PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(mine LANGUAGES NONE)
find_package(pyacrl CONFIG REQUIRED)
message(STATUS "back ends: ${PYACRL_BACK_ENDS}.")
"""
REFUSES_THE_HOST = """
[ "$1" = --version ] && echo 'nvcc: NVIDIA (R) Cuda compiler driver' && exit
echo 'host_config.h:132:2: error: #error -- unsupported GNU version!' >&2; exit 1
"""
LACKS_CPP20 = f"""
case "$*" in *c++20*) echo "nvcc fatal   : Value 'c++20' is not defined" >&2; exit 1;; esac
exec {shutil.which("nvcc")} "$@"
"""


@pytest.fixture
def configure(tmp_path):
    """Configures a user's project with this script as nvcc. Gives its status and its output."""

    def configure(script, *options):
        (tmp_path / "CMakeLists.txt").write_text(PROJECT)
        for folder in ("bin", "nvvm/libdevice"):  # by these CMake knows a toolkit
            (tmp_path / folder).mkdir(parents=True)
        nvcc = tmp_path / "bin" / "nvcc"
        nvcc.write_text(f"#!/bin/sh\n{script}\n")
        nvcc.chmod(0o755)
        settings = [f"-Dpyacrl_DIR={PACKAGE}", "-DPYACRL_INSTRUCTION_SETS=", *options]
        done = subprocess.run(
            ["cmake", ".", "-Bbuild", "-DPYACRL_XSIMD_INCLUDE_DIR=unused", *settings],
            cwd=tmp_path,
            env=os.environ | {"PATH": f"{nvcc.parent}:{os.environ['PATH']}", "CUDACXX": ""},
            capture_output=True,
            text=True,
            check=False,
        )
        return done.returncode, " ".join((done.stdout + done.stderr).split())

    return configure


@pytest.mark.parametrize(
    ("script", "architectures", "complaint"),
    [
        (REFUSES_THE_HOST, "80", "unsupported GNU version"),
        pytest.param(LACKS_CPP20, "80", "'c++20' is not defined", marks=needs_nvcc),
        pytest.param(f'exec {shutil.which("nvcc")} "$@"', "11", "compute_11", marks=needs_nvcc),
    ],
    ids=["host compiler", "C++20", "architecture"],
)
def test_auto_skips_an_nvcc_that_cannot_build_us(configure, script, architectures, complaint):
    status, output = configure(script, f"-DPYACRL_CUDA_ARCHITECTURES={architectures}")
    assert status == 0 and "back ends: baseline." in output
    assert "Building without CUDA" in output and complaint in output


def test_on_makes_it_an_error(configure):
    status, output = configure(REFUSES_THE_HOST, "-DPYACRL_CUDA=ON")
    assert status != 0
    assert "PYACRL_CUDA is ON, but" in output and "unsupported GNU version" in output


def test_off_never_runs_nvcc(configure, tmp_path):
    status, output = configure(f"touch {tmp_path}/ran", "-DPYACRL_CUDA=OFF")
    assert status == 0 and "back ends: baseline." in output
    assert not (tmp_path / "ran").exists()
