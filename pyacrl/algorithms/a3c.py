"""Asynchronous advantage actor-critic (Mnih et al., 2016)."""

from pyacrl.algorithms.a2c import A2C
from pyacrl.config import A3CConfig
from pyacrl.training.asynchronous import AsyncTrainer


class A3C(A2C):
    """Asynchronous advantage actor-critic: A2C on worker threads that share their weights.

    Each worker copies the shared weights, takes `n_steps` in its own envs, finds the gradient of
    A2C's loss, and applies it to the shared weights and optimiser state without waiting for the
    others. So this is the one trainer whose runs a seed does not repeat. Its settings are those of
    `pyacrl.config.A3CConfig`.
    """

    name = "a3c"
    config: A3CConfig
    trainer_class = AsyncTrainer
