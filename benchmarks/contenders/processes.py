"""Work that is a whole process, or several at once."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from benchmarks.contenders import inputs
from benchmarks.timing import Job, repeat
from benchmarks.worker import Way, Worker, undo


def python(*arguments: str) -> Job:
    return repeat(lambda: subprocess.run([sys.executable, *arguments], check=True))


def train(*arguments: str) -> Job:
    command = "-m", "pyacrl", "train", *arguments, "--out"
    return repeat(lambda: python(*command, str(inputs.folder()))(1))


def together(way: Way, count: int, as_ranks: bool = False) -> Job:
    """A unit of work ends when each process has done one."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def start(rank: int) -> Worker:
        torchruns = {  # what torchrun sets
            **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count)),
            **{"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "OMP_NUM_THREADS": "1"},
        }
        return undo.enter_context(closing(Worker(**torchruns if as_ranks else {})))

    pool = undo.enter_context(ThreadPoolExecutor(count))
    timers = list(pool.map(lambda worker: worker.set_up(way), list(map(start, range(count)))))
    return lambda units: list(pool.map(lambda timer: timer(units), timers))
