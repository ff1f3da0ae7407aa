import signal

import pytest
import torch

from pyacrl import native
from pyacrl.cli import main

BACK_ENDS = ["avx512", "avx2", "baseline", "emulated_grid", "cuda"]


def _forget_back_end():
    native.instruction_set.cache_clear()
    native.cpu.cache_clear()


def _require_cuda():
    if not (torch.cuda.is_available() and native.is_built("cuda")):
        pytest.skip("needs a CUDA card")


@pytest.fixture
def use_back_end(monkeypatch):
    """Switches the CPU module that new objects use."""

    def use(name):
        if name not in [*native.instruction_sets(), "emulated_grid"] or not native.is_built(name):
            pytest.skip(f"{name} is not built, or this processor lacks it")
        monkeypatch.setenv("PYACRL_ISA", name)
        _forget_back_end()

    yield use
    _forget_back_end()


@pytest.fixture(params=BACK_ENDS)
def any_back_end(request, use_back_end):
    """Each compiled module in turn. Its value is the device to ask for."""
    if request.param == "cuda":
        _require_cuda()
        return "cuda"
    use_back_end(request.param)
    return "cpu"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        _require_cuda()
    return request.param


@pytest.fixture(params=["fused", "torch"])
def engine(request):
    return request.param


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Runs a `pyacrl` command in an empty folder. Gives its status, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(command):
        try:
            code = main(command.split())
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return run


def pytest_configure():
    # A shell's background jobs start with Ctrl-C ignored, and tests send it.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """`-m cuda` selects every test that runs on a card."""
    for item in items:
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        if "cuda" in (parameters.get("device"), parameters.get("any_back_end")):
            item.add_marker(pytest.mark.cuda)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        _require_cuda()
