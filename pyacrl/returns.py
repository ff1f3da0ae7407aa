"""Returns and advantages of a rollout: the weights that a log-probability can be given.

All take and give arrays as `gae` does, and run on its kernels.
"""

import functools
import sys
from typing import Any

import numpy as np

from pyacrl import checks, machine, native
from pyacrl.arrays import BOOL, FLOAT32, FLOAT64, HOST, Array, Gpu, Place, is_tensor, to_numpy

_THREADED_SIZE = 2**18  # below this, asking how many cores there are costs more than they save


def gae(
    rewards: Array,
    values: Array,
    last_values: Array,
    terminated: Array,
    truncated: Array | None = None,
    final_values: Array | None = None,
    gamma: float = 0.99,
    gae_lambda: float = 0.95,
    *,
    out: tuple[Array, Array] | None = None,
    threads: int | None = None,
) -> tuple[Array, Array]:
    """Computes generalised advantage estimates (GAE) for a rollout of T steps in N envs.

    Arrays have time as their first axis: `[T, N]`, or `[T]` for one env. They may be NumPy arrays,
    lists or torch tensors.

    Args:
        rewards: The reward of each step.
        values: The critic's value of the observation that each step began with.
        last_values: `[N]`, the value of the observation that follows the last step.
        terminated: True in row t if step t ended its episode for good. No reward follows it.
        truncated: True in row t if the episode was cut short after step t, as by a time limit.
        final_values: Where `truncated` is True, the value of the observation at which the episode
            stopped. It stands in for the rewards that were cut off. Other entries are not used.
        gamma: The discount.
        gae_lambda: 0 trusts the critic after one step, and 1 uses the rewards alone.
        out: Two arrays of your own to fill, which must not overlap an input.
        threads: The most CPU threads to use. By default, a large input uses every core.

    Returns:
        The advantages, and the returns, which are advantages plus values. They are tensors on the
            inputs' device if `rewards` or `values` is a tensor, and otherwise NumPy arrays. They
            are float64 if `values` is, and otherwise float32. They carry no gradient.

    Raises:
        ValueError: An episode was truncated and there are no `final_values`, or shapes differ.
    """
    rollout = rewards, values, last_values, terminated, truncated, final_values
    results: tuple[Array, Array] | None = None
    if out is None and threads is None:
        results = native.cpu().gae_if_ready(*rollout, gamma, gae_lambda, _THREADED_SIZE)
    return results or _estimate(*rollout, gamma, gae_lambda, out, threads)


def total_return(
    rewards: Array, terminated: Array, truncated: Array | None = None, gamma: float = 0.99
) -> Array:
    """Gives, at every step, the discounted return of that step's whole episode.

    Only the part of an episode that lies within the arrays counts. The arguments are as for `gae`,
    and the result has the shape of `rewards`.
    """
    return _sum_rewards(rewards, terminated, truncated, gamma, from_the_start=True)


def reward_to_go(
    rewards: Array, terminated: Array, truncated: Array | None = None, gamma: float = 0.99
) -> Array:
    """Gives, at every step, the discounted sum of the rewards from that step on.

    The sum stops where either flag is set or the arrays end. The arguments are as for `gae`, and
    the result has the shape of `rewards`.
    """
    return _sum_rewards(rewards, terminated, truncated, gamma, from_the_start=False)


def monte_carlo_advantage(
    rewards: Array,
    values: Array,
    last_values: Array,
    terminated: Array,
    truncated: Array | None = None,
    final_values: Array | None = None,
    gamma: float = 0.99,
) -> Array:
    """Gives each step's reward-to-go, less the critic's value of that step.

    Where an episode is truncated or the arrays end, a value stands in for the missing rewards. The
    arguments are as for `gae`, and the result equals its advantages with `gae_lambda=1`.
    """
    return gae(rewards, values, last_values, terminated, truncated, final_values, gamma, 1.0)[0]


def td_error(
    rewards: Array,
    values: Array,
    last_values: Array,
    terminated: Array,
    truncated: Array | None = None,
    final_values: Array | None = None,
    gamma: float = 0.99,
) -> Array:
    """Gives each step's temporal-difference error, `r + gamma * V(s') - V(s)`.

    The arguments are as for `gae`, and the result equals its advantages with `gae_lambda=0`.
    """
    return gae(rewards, values, last_values, terminated, truncated, final_values, gamma, 0.0)[0]


def n_step_advantage(
    rewards: Array,
    values: Array,
    last_values: Array,
    terminated: Array,
    truncated: Array | None = None,
    final_values: Array | None = None,
    gamma: float = 0.99,
    n: int = 5,
) -> Array:
    """Gives each step's `n`-step return, less the critic's value of that step.

    That return is the next `n` discounted rewards, plus the discounted value of the state that they
    lead to. Near the end of an episode or of the arrays, there are fewer rewards. The other
    arguments are as for `gae`, and the result has the shape of `rewards`.
    """
    rollout = rewards, values, last_values, terminated, truncated, final_values
    return _estimate(*rollout, gamma, 1.0, horizon=checks.integer("n", n))[0]


def _sum_rewards(
    rewards: Array, terminated: Array, truncated: Array | None, gamma: float, from_the_start: bool
) -> Array:
    """The advantages under a critic that always says 0. They are float64 if `rewards` is."""
    given = rewards if is_tensor(rewards) else to_numpy(rewards, "rewards")
    zeros = given.new_zeros if is_tensor(given) else functools.partial(np.zeros, dtype=given.dtype)
    values, last_values = zeros(given.shape), zeros(given.shape[1:])
    final_values = None if truncated is None else values
    rollout = given, values, last_values, terminated, truncated, final_values
    return _estimate(*rollout, gamma, 1.0, from_the_start=from_the_start)[0]


def _estimate(
    rewards: Array,
    values: Array,
    last_values: Array,
    terminated: Array,
    truncated: Array | None,
    final_values: Array | None,
    gamma: float,
    gae_lambda: float,
    out: tuple[Array, Array] | None = None,
    threads: int | None = None,
    horizon: int = 0,
    from_the_start: bool = False,
) -> tuple[Array, Array]:
    gamma = checks.number("gamma", gamma, high=1)
    gae_lambda = checks.number("gae_lambda", gae_lambda, high=1)
    tensor = values if is_tensor(values) else rewards if is_tensor(rewards) else None
    place = Gpu(tensor.device) if tensor is not None and _has_kernels(tensor) else HOST
    if not (place.is_gpu and is_tensor(values)):
        values = to_numpy(values, "values")
    is_double = values.itemsize == 8 and (
        values.is_floating_point() if is_tensor(values) else values.dtype.kind == "f"
    )
    dtype = FLOAT64 if is_double else FLOAT32

    rewards = place.cast(rewards, dtype, "rewards")
    shape = tuple(rewards.shape)
    if len(shape) not in (1, 2):
        raise ValueError(f"rewards must have shape [T, N] or [T], not {shape}")
    steps, envs = shape if len(shape) == 2 else (shape[0], 1)
    values = place.convert(values, dtype, shape, "values")
    last_values = place.cast(last_values, dtype, "last_values")
    found = last_values.shape
    if found != (envs,) and found not in ((1, envs), (envs, 1), () if envs == 1 else None):
        raise ValueError(f"last_values must have shape {(envs,)}, not {tuple(found)}")
    terminated = place.convert(terminated, BOOL, shape, "terminated")
    if truncated is not None:
        truncated = place.convert(truncated, BOOL, shape, "truncated")
    if final_values is None:
        if truncated is not None:
            require_no_truncation(terminated, truncated)
        truncated = None
    elif truncated is None:
        raise ValueError("final_values needs `truncated`, which says where they apply")
    else:
        final_values = place.convert(final_values, dtype, shape, "final_values")

    if out is None:
        results = place.empty(shape, dtype), place.empty(shape, dtype)
    else:
        results = _checked_outputs(out, shape, place)
    is_small = threads is None and steps * envs < _THREADED_SIZE
    threads = 1 if is_small else machine.thread_count(threads)
    kernel = place.backend.gae64 if is_double else place.backend.gae32
    inputs = rewards, values, last_values, terminated, truncated, final_values
    kernel(steps, envs, gamma, gae_lambda, threads, *inputs, *results, horizon, from_the_start)
    if out is not None or tensor is None or place.is_gpu:
        return results
    advantages, returns = (
        sys.modules["torch"].from_numpy(each).to(tensor.device) for each in results
    )
    return advantages, returns


def require_no_truncation(terminated: Array, truncated: Array) -> None:
    if (truncated.reshape(-1) > terminated.reshape(-1)).any():
        raise ValueError(
            "an episode was truncated, so final_values is needed: "
            "the value of the observation at which it stopped"
        )


def _has_kernels(tensor: Any) -> bool:
    return bool(tensor.is_cuda) and native.is_built("cuda")


def _checked_outputs(out: Any, shape: tuple[int, ...], place: Place) -> tuple[Array, Array]:
    if not isinstance(out, tuple | list) or len(out) != 2:
        raise TypeError("out must be a pair of arrays: (advantages, returns)")
    for array in out:
        if getattr(array, "shape", None) != shape:
            raise ValueError(f"each array in out must have shape {shape}, on {place.name}")
        if getattr(array, "requires_grad", False):
            raise ValueError("the arrays in out must not require a gradient")
    return out[0], out[1]
