"""The weights that a log-probability can be given, against their definitions."""

import numpy as np
import pytest
import torch

import pyacrl
from pyacrl.arrays import to_numpy


def by_definition(rollout, gamma, n):
    """Each step's next n rewards, then the value of wherever that stops, less its own."""
    rewards, values, last_values, terminated, truncated, final_values = rollout
    following = np.where(truncated, final_values, np.vstack([values[1:], last_values]))
    result = -values.astype(np.float64)
    for first, env in np.ndindex(rewards.shape):
        for t in range(first, min(first + n, len(rewards))):
            result[first, env] += gamma ** (t - first) * rewards[t, env]
            if terminated[t, env] or truncated[t, env]:
                break
        if not terminated[t, env]:
            result[first, env] += gamma ** (t + 1 - first) * following[t, env]
    return result


@pytest.mark.parametrize(("steps", "envs"), [(1, 1), (7, 3), (20, 11), (130, 2)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_each_weight_matches_its_definition(steps, envs, dtype, any_back_end):
    random, gamma = np.random.default_rng(steps), 0.9
    rewards, values, final_values = random.normal(size=(3, steps, envs)).astype(dtype)
    terminated, truncated = random.random((2, steps, envs)) < 0.1
    rollout = rewards, values, values[0] + 1, terminated, truncated, final_values
    given = [torch.tensor(array, device=any_back_end) for array in rollout]

    def check(found, expected):
        assert found.dtype == given[0].dtype and found.device == given[0].device
        tolerance = 1e-5 if dtype is np.float32 else 1e-12
        np.testing.assert_allclose(to_numpy(found), expected, atol=tolerance)

    check(pyacrl.td_error(*given, gamma), by_definition(rollout, gamma, 1))
    check(pyacrl.monte_carlo_advantage(*given, gamma), by_definition(rollout, gamma, steps))
    for n in (1, 3, steps, 10**6):
        check(pyacrl.n_step_advantage(*given, gamma, n), by_definition(rollout, gamma, n))

    zeros = 0 * values
    sums = by_definition((rewards, zeros, zeros[0], terminated, truncated, zeros), gamma, steps)
    check(pyacrl.reward_to_go(given[0], *given[3:5], gamma), sums)
    for t in range(1, steps):
        sums[t] = np.where(terminated[t - 1] | truncated[t - 1], sums[t], sums[t - 1])
    check(pyacrl.total_return(given[0], *given[3:5], gamma), sums)


def test_worked_values():
    rewards, values, ends, never = [1, 2, 3], [2, 4, 20], [False, True, False], [False] * 3
    assert pyacrl.reward_to_go(rewards, ends, gamma=0.5).tolist() == [2, 2, 3]
    assert pyacrl.total_return(rewards, never, gamma=0.5).tolist() == [2.75] * 3
    assert pyacrl.td_error(rewards, values, 8, never, gamma=0.5).tolist() == [1, 8, -13]
    assert pyacrl.n_step_advantage(rewards, values, 8, never, gamma=0.5, n=2).tolist() == [
        5,
        1.5,
        -13,
    ]
    assert pyacrl.td_error([0.0], [0.55], 0.75, [False]) == pytest.approx([0.1925])


def test_a_huge_reward_stays_out_of_reach():
    found = pyacrl.n_step_advantage([1, 1, 1, np.inf], [0] * 4, 0, [False] * 4, gamma=1, n=2)
    assert found.tolist() == [2, 2, np.inf, np.inf]


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="n must be at least 1"):
        pyacrl.n_step_advantage([1], [1], 0, [False], n=0)
    with pytest.raises(ValueError, match="final_values is needed"):
        pyacrl.td_error([1], [1], 0, [False], [True])
    with pytest.raises(ValueError, match="terminated must have shape"):
        pyacrl.total_return([1, 2], [False])
    with pytest.raises(ValueError, match="rewards must have shape"):
        pyacrl.reward_to_go(np.zeros((2, 2, 2)), [False])
