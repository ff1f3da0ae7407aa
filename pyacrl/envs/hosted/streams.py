"""The global random streams of Python, NumPy and torch, which some envs draw from."""

import contextlib
import pickle
import random
import sys
from collections.abc import Iterator

import numpy as np


def seed_global_streams(seed: int) -> None:
    """Each gets its own number, or Python's, NumPy's and torch's would draw alike."""
    np.random.seed(seed % 2**32)
    random.seed(seed + 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed((seed + 2**31) % 2**32)


@contextlib.contextmanager
def own_streams(seed: int) -> Iterator[None]:
    """They are seeded meanwhile, and put back afterwards."""
    torch, states = sys.modules.get("torch"), (random.getstate(), np.random.get_state())
    try:
        with torch.random.fork_rng([]) if torch else contextlib.nullcontext():
            seed_global_streams(seed)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def global_streams() -> bytes:
    """Changes when any of them is drawn from."""
    torch = sys.modules.get("torch")
    torchs = torch.get_rng_state().numpy() if torch else None
    return pickle.dumps((random.getstate(), np.random.get_state(), torchs))
