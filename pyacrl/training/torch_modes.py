"""torch's process-wide and per-thread modes, as a run needs them while it lasts."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

_BACKENDS: Any = torch.backends
_MATMUL = _BACKENDS.cuda.matmul, _BACKENDS.mkldnn.matmul
_CUDNN = _BACKENDS.cudnn.conv, _BACKENDS.cudnn.rnn


def acting(device: torch.device, precision: str) -> contextlib.ExitStack:
    """Until it is closed, the network computes at `precision`, whatever the caller has set."""
    flags = [*_CUDNN, _MATMUL[0]] if device.type == "cuda" else [_MATMUL[1]]
    wanted = ("none", "ieee") if precision == "float32" or device.type != "cuda" else ("tf32",)
    undo = contextlib.ExitStack()
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        undo.enter_context(torch.autocast(device.type, enabled=False))
    if any(each.fp32_precision not in wanted for each in flags):
        undo.enter_context(_precision("ieee" in wanted))
    return undo


def use_threads(undo: contextlib.ExitStack, threads: int | None) -> None:
    if threads is not None and threads != (previous := torch.get_num_threads()):
        undo.callback(torch.set_num_threads, previous)
        torch.set_num_threads(threads)


def learn(
    undo: contextlib.ExitStack, device: torch.device, precision: str, threads: int | None
) -> None:
    """Sets all that training needs, until `undo` is closed."""
    if torch.is_inference_mode_enabled() or not torch.is_grad_enabled():
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
    undo.enter_context(acting(device, precision))
    use_threads(undo, threads)
    if device.type == "cuda":
        undo.enter_context(torch.cuda.device(device))
        # torch's own backward thread starts with no CUDA context, and cuBLAS warns of that.
        undo.enter_context(torch.autograd.set_multithreading_enabled(False))


@contextlib.contextmanager
def _precision(is_exact: bool) -> Iterator[None]:
    """torch has an old and a new set of flags, and reading the old raises unless they agree."""
    new, matmul, cudnn = [each.fp32_precision for each in (*_MATMUL, *_CUDNN)], "highest", True
    with contextlib.suppress(RuntimeError):  # the user has set the new ones alone
        matmul = torch.get_float32_matmul_precision()
    with contextlib.suppress(RuntimeError):
        cudnn = _BACKENDS.cudnn.allow_tf32

    def set_all(matmul: str, cudnn: bool, new: list[str]) -> None:
        torch.set_float32_matmul_precision(matmul)
        _BACKENDS.cudnn.allow_tf32 = cudnn
        for flag, value in zip((*_MATMUL, *_CUDNN), new, strict=True):
            flag.fp32_precision = value

    set_all("highest" if is_exact else "high", not is_exact, ["ieee" if is_exact else "tf32"] * 4)
    try:
        yield
    finally:
        set_all(matmul, cudnn, new)
