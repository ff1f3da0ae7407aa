"""Exact answers for a `Table`, by dynamic programming.

In each function, `gamma` is the discount. `horizon` is the number of steps that count, such as an
env's time limit, and None means that there is no limit. A `policy` is an action for each state, or
`[states, actions]` probabilities.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from pyacrl import checks
from pyacrl.arrays import FLOAT64, HOST, INT64
from pyacrl.envs.tables.table import NumpyArray, Table, distributions

_MAX_SWEEPS = 100_000
_TOLERANCE = 1e-13


@dataclass(frozen=True)
class Solution:
    """A policy and its exact values."""

    expected_return: float
    """The expected return of an episode."""
    values: NumpyArray
    """`[states]`, the expected return from each state."""
    action_values: NumpyArray
    """`[states, actions]`, the expected return after each action."""
    policy: NumpyArray
    """`[states, actions]` probabilities. With a horizon, they are those of the first step."""


def solve(table: Table, gamma: float = 1.0, horizon: int | None = None) -> Solution:
    """Finds the best policy among those that keep to the table's masks, and its values."""
    states = np.arange(table.states)
    penalty = 0 if table.action_masks is None else np.where(table.action_masks, 0, -np.inf)
    choices = np.zeros(table.states, np.int64)

    def improve(action_values: NumpyArray) -> NumpyArray:
        allowed = action_values + penalty
        best = allowed.max(1)
        # A tie keeps the earlier choice. Undiscounted, a later one may circle and never collect.
        is_beaten = best - allowed[states, choices] > _TOLERANCE * abs(best)
        np.copyto(choices, allowed.argmax(1), where=is_beaten)
        return np.asarray(np.eye(table.actions)[choices])

    return _back_up(table, improve, gamma, horizon)


def evaluate(
    table: Table, policy: ArrayLike, gamma: float = 1.0, horizon: int | None = None
) -> Solution:
    """Finds the values of the given policy."""
    probabilities = _as_probabilities(table, policy)
    return _back_up(table, lambda _: probabilities, gamma, horizon)


def visits(
    table: Table, policy: ArrayLike, gamma: float = 1.0, horizon: int | None = None
) -> NumpyArray:
    """Gives how many steps an episode is expected to take from each state, discounted."""
    flow = _as_probabilities(table, policy)[..., None] * _carried(table, gamma)

    def sweep(counts: NumpyArray) -> NumpyArray:
        moved = (counts[:, None, None] * flow).ravel()
        return np.asarray(table.start + np.bincount(table.next_states.ravel(), moved, table.states))

    return _settle(sweep, table.states, horizon)


def _back_up(
    table: Table, policy_for: Callable[[NumpyArray], NumpyArray], gamma: float, horizon: int | None
) -> Solution:
    rewards, carried = np.vecdot(table.probabilities, table.rewards), _carried(table, gamma)
    action_values = policy = rewards

    def sweep(values: NumpyArray) -> NumpyArray:
        nonlocal action_values, policy
        action_values = rewards + np.vecdot(carried, values[table.next_states])
        policy = policy_for(action_values)
        return np.asarray(np.vecdot(policy, action_values))

    values = _settle(sweep, table.states, horizon)
    return Solution(float(table.start @ values), values, action_values, policy)


def _carried(table: Table, gamma: float) -> NumpyArray:
    """The weight of the next state's value in each outcome."""
    return np.asarray(checks.number("gamma", gamma, 0, 1) * table.probabilities * ~table.terminated)


def _settle(
    sweep: Callable[[NumpyArray], NumpyArray], states: int, horizon: int | None
) -> NumpyArray:
    values = np.zeros(states)
    for _ in range(_MAX_SWEEPS if horizon is None else checks.integer("horizon", horizon)):
        before, values = values, sweep(values)
        if abs(values - before).max() <= _TOLERANCE * abs(values).max():
            return values
    if horizon is None:
        raise ValueError("some episodes seem never to end: give a horizon, or a lower gamma")
    return values


def _as_probabilities(table: Table, policy: ArrayLike) -> NumpyArray:
    array = HOST.cast(policy, FLOAT64, "policy")
    if array.ndim < 2:
        choices = HOST.convert(array, INT64, (table.states,), "policy")
        if choices.min() < 0 or choices.max() >= table.actions:
            raise ValueError(f"policy must hold actions from 0 to {table.actions - 1}")
        array = np.eye(table.actions)[choices]
    array = distributions("policy", array, (table.states, table.actions))
    return np.asarray(array / array.sum(1, keepdims=True))
