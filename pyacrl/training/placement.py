"""Which device a run uses, and the process-wide torch settings that it needs meanwhile."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from pyacrl import machine, native
from pyacrl.arrays import parse_device
from pyacrl.config import Config

# A GPU takes a few tenths of a millisecond for an env step or a gradient step, however small. A CPU
# thread does about this many multiply-adds in that time. It is an estimate, not a measurement.
_GPU_WORK_PER_THREAD = 2**23


def choose_device(config: Config, policy: nn.Module, env_device: str) -> tuple[torch.device, str]:
    """The device and the reason."""
    homes = [*(str(parameter.device) for parameter in policy.parameters()), env_device]
    pinned = next((home for home in homes if home != "cpu"), None)
    weights = sum(parameter.numel() for parameter in policy.parameters())
    if config.device != "auto":
        return parse_device(config.device), "as asked"
    if pinned is not None:
        return parse_device(pinned), "the env or the policy is there already"
    threads = min(machine.thread_count(config.threads), 8)
    work = weights * config.n_steps * config.num_envs * (1 + 3 * config.passes())
    if work / (config.n_steps + config.steps_per_update()) < _GPU_WORK_PER_THREAD * threads:
        return torch.device("cpu"), "batches this small would gain nothing from a GPU"
    if not torch.cuda.is_available():
        return torch.device("cpu"), "no GPU is available"
    return parse_device("cuda"), "the batches are large enough to gain from it"


def storage_device(device: torch.device) -> str:
    """Rollouts stay beside the network wherever there are kernels for that."""
    return str(device) if device.type == "cuda" and native.is_built("cuda") else "cpu"


@contextlib.contextmanager
def torch_settings(config: Config, device: torch.device) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        if config.threads is not None:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(config.threads)
        if device.type == "cuda":
            undo.enter_context(torch.cuda.device(device))
            matmul = torch.backends.cuda.matmul
            undo.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            matmul.fp32_precision = "ieee" if config.precision == "float32" else "tf32"
        yield
