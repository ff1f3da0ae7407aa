"""`pyacrl info`."""

import argparse
from collections.abc import Sequence
from importlib import metadata

from pyacrl import machine, native


def main(arguments: Sequence[str]) -> None:
    argparse.ArgumentParser("pyacrl info", description="Describe this install.").parse_args(
        arguments
    )
    import torch

    for package in ("pyacrl", "torch", "gymnasium", "numpy"):
        print(f"{package}: {metadata.version(package)}")
    offered = ", ".join(native.instruction_sets())
    print(f"instruction set: {native.instruction_set()} (this machine runs {offered})")
    print(f"threads: {machine.thread_count(None)}")
    print(f"CUDA kernels: {'built' if native.is_built('cuda') else 'not built'}")
    cards = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    print(f"CUDA devices: {', '.join(cards) or 'none'}")
