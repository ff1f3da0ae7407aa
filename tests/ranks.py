"""Two processes that form a job on the loopback interface, and run what a test sends them."""

import datetime
import multiprocessing
import os
import pickle
import socket
import warnings

import torch
import torch.distributed as dist

LOOPBACK = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _serve(rank, meeting_file, pipe):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    warnings.simplefilter("error")
    patience = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", meeting_file.as_uri(), patience, world_size=2, rank=rank)
    while True:
        function, arguments = pipe.recv()
        try:
            result = function(rank, *arguments)
        except BaseException as error:
            result = error
        pipe.send_bytes(pickle.dumps(result))  # tensors by value


class Pair:
    def __init__(self, meeting_file):
        context = multiprocessing.get_context("spawn")
        self._pipes, self.processes = [], []
        for rank in range(2):
            here, there = context.Pipe()
            process = context.Process(target=_serve, args=(rank, meeting_file, there))
            process.start()
            there.close()
            self._pipes.append(here)
            self.processes.append(process)

    def outcomes(self, function, *arguments):
        """What `function(rank, *arguments)` returned or raised on each rank; None if it died."""
        for pipe in self._pipes:
            pipe.send((function, arguments))
        return [self._receive(pipe) for pipe in self._pipes]

    def __call__(self, function, *arguments):
        results = self.outcomes(function, *arguments)
        for result in results:
            if isinstance(result, BaseException):
                raise RuntimeError(f"the ranks gave {results}") from result
        return results

    def _receive(self, pipe):
        if not pipe.poll(50):
            self.close()
            raise TimeoutError("a rank hangs")
        try:
            return pickle.loads(pipe.recv_bytes())
        except EOFError:
            return None

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
