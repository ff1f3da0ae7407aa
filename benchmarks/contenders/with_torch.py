"""A large float32 matrix product: the limit on any network's speed on this machine."""

import torch

from benchmarks import machine
from benchmarks.timing import Job, repeat
from benchmarks.workloads import SGEMM_SIZE, Workload


def sgemm(_: Workload) -> Job:
    torch.set_num_threads(machine.core_count())
    left, right, product = torch.randn(3, SGEMM_SIZE, SGEMM_SIZE)
    return repeat(lambda: torch.mm(left, right, out=product))
