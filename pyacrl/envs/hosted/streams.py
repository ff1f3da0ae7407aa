"""The global random streams of Python, NumPy and torch, which some envs draw from."""

import pickle
import random
import sys

import numpy as np


def seed_global_streams(seed: int) -> None:
    """Each gets its own number, or Python's, NumPy's and torch's would draw alike."""
    np.random.seed(seed % 2**32)
    random.seed(seed + 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed((seed + 2**31) % 2**32)


def global_streams() -> bytes:
    """Changes when any of them is drawn from."""
    torch = sys.modules.get("torch")
    torchs = torch.get_rng_state().numpy() if torch else None
    return pickle.dumps((random.getstate(), np.random.get_state(), torchs))
