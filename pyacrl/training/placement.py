"""Which device, engine and number of torch threads a job is fastest on.

The rules are pure functions of its shape. Their constants were measured on an H100 beside 16 Xeon
cores, as docs/gpu.md says; only their ratios matter.
"""

import math
from typing import Literal, NamedTuple

import torch
from torch import nn

from pyacrl import native
from pyacrl.arrays import parse_device
from pyacrl.config import Config, NPGConfig

Envs = Literal["movable", "native", "python"]  # native ones may have to stay on the host
Runs = Literal["fused", "captured", "eager"]  # by autograd, in a CUDA graph or without one

# Their CUDA kernels are tested in emulation alone, so on a card only engine="fused" takes them.
UNTRIED_ON_CARD = {
    "recurrent",
    "layer_norm",
    "elu",
    "silu",
    "gelu",
    "critic_only",
    "distributed",
    "mixed actions",
}

_MICROSECOND = 1e-6
_CUDA_START = 1.5  # seconds


class Job(NamedTuple):
    config: Config
    work: int  # multiply-adds of one sample's forward pass
    envs: Envs
    runs: Runs
    threads: int
    steps_in_turn: int = 1  # that a recurrent policy's gradient goes back through


def cpu_seconds(job: Job) -> float:
    """Of one iteration, less the time of any Python env."""
    config = job.config
    rows = config.samples_per_step()
    if job.runs == "fused":
        acting = min(job.threads, max(1, config.num_envs / 64))  # a thread takes 64 envs at once
        step, minibatch = 1 + config.num_envs * job.work / 2 / 41e3 / acting, 5
        rate = 41e9 * min(job.threads, max(2, rows / 330), 16) ** 0.9
    else:
        step, minibatch = 130.0, 600 + 600 * job.steps_in_turn
        rate = 30e9 * torch_threads(job) ** 0.7
    natural = 12e-3 + _natural_work(job) / (50e9 * math.sqrt(job.threads))
    return 5e-5 + _seconds(job, step, minibatch, rate) + natural * isinstance(config, NPGConfig)


def card_seconds(job: Job) -> float:
    config, work = job.config, job.work
    step, minibatch, rate = {
        "fused": (14 + min(work, 150_000) / 5000, 30 + work / 1800, 13e12),
        "captured": (60, 130 + 90 * job.steps_in_turn, 5e12),
        "eager": (500, 1500 + 1000 * job.steps_in_turn, 5e12),
    }[job.runs]
    if job.envs != "movable":  # each step goes to the host and back, with no graph
        step = (240 + step if job.runs == "fused" else 700) + config.num_envs / 50
    natural = 19e-3 + _natural_work(job) / 5e12
    return 2e-4 + _seconds(job, step, minibatch, rate) + natural * isinstance(config, NPGConfig)


def prefers_card(job: Job, on_card: Job | None = None) -> bool:
    """Starting CUDA counts where the run's length is known, which the default does not tell."""
    config = job.config
    iterations = config.total_steps / (config.n_steps * config.num_envs)
    start = 0 if config.total_steps == Config.total_steps else _CUDA_START / iterations
    return card_seconds(on_card or job) + start < cpu_seconds(job)


def prefers_torch_on_card(config: Config, weights: int) -> bool:
    """At lower precisions, cuBLAS beats our tiles on wide layers and large minibatches."""
    widest = {"float32": math.inf, "tf32": 400_000, "bf16": 320_000}[config.precision]
    return weights > widest and config.samples_per_step() >= 8192


def torch_threads(job: Job) -> int:
    """Each further thread adds to the cost of every operation, so small ones get few."""
    work = max(
        job.config.samples_per_step() * job.work // job.steps_in_turn, _natural_work(job) / 25
    )
    return max(1, min(job.threads, round(math.sqrt(work / 2e6))))


def work_of(policy: nn.Module) -> int:
    """A convolution uses each weight at many positions."""
    return sum(p.numel() * (64 if p.ndim > 2 else 1) for p in policy.parameters())


def choose_device(
    job: Job, policy: nn.Module, env_device: str, on_card: Job | None = None
) -> tuple[torch.device, str]:
    """The device and the reason."""
    homes = [*(str(parameter.device) for parameter in policy.parameters()), env_device]
    if job.config.device != "auto":
        return parse_device(job.config.device), "as asked"
    if pinned := next((home for home in homes if home != "cpu"), None):
        return parse_device(pinned), "the env or the policy is there already"
    if not prefers_card(job, on_card):
        return torch.device("cpu"), "a job this small would gain nothing from a GPU"
    if not torch.cuda.is_available():
        return torch.device("cpu"), "no GPU is available"
    card = parse_device("cuda")
    without_kernels = job._replace(envs="python", runs="eager")
    if (reason := missing_kernels(card)) and not prefers_card(job, without_kernels):
        return torch.device("cpu"), f"the GPU would be slower: {reason}"
    return card, "the batches are large enough to gain from it"


def missing_kernels(card: torch.device) -> str | None:
    """Why our kernels cannot run on that card, if they cannot."""
    if not native.is_built("cuda"):
        return "pyacrl was built without CUDA"
    reason: str | None = native.cuda().check_device(card.index)
    return reason


def storage_device(device: torch.device) -> str:
    """Rollouts stay beside the network wherever there are kernels for that."""
    return str(device) if device.type == "cuda" and not missing_kernels(device) else "cpu"


def _seconds(job: Job, step: float, minibatch: float, rate: float) -> float:
    config = job.config
    latency = step * config.n_steps + minibatch * config.steps_per_update()
    work = job.work * config.n_steps * config.num_envs * (1 + 3 * config.passes())
    return latency * _MICROSECOND + work / (rate * (2 if isinstance(config, NPGConfig) else 1))


def _natural_work(job: Job) -> int:
    products = job.config.cg_max_steps + 2 if isinstance(job.config, NPGConfig) else 0
    return 3 * products * job.work * job.config.n_steps * job.config.num_envs
