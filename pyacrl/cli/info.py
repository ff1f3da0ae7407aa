"""`pyacrl info`."""

from collections.abc import Sequence

from pyacrl import machine, native
from pyacrl.cli.arguments import Parser
from pyacrl.versions import versions


def main(arguments: Sequence[str]) -> None:
    Parser("pyacrl info", description="Describe this install.").parse_args(arguments)
    import torch

    for package, version in versions().items():
        print(f"{package}: {version}")
    offered = ", ".join(native.instruction_sets())
    print(f"instruction set: {native.instruction_set()} (this machine runs {offered})")
    print(f"threads: {machine.thread_count(None)}")
    print(f"CUDA kernels: {'built' if native.is_built('cuda') else 'not built'}")
    cards = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    print(f"CUDA devices: {', '.join(cards) or 'none'}")
