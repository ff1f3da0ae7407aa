import tracemalloc

import numpy as np
import pytest
import torch

from pyacrl import gae
from pyacrl.arrays import to_numpy

NO, AT_1 = [0, 0, 0], [0, 1, 0]
TABLE = {
    "no ending": ({}, [2.1875, 4.75, -13]),
    "terminated": ({"terminated": AT_1}, [0.5, -2, -13]),
    "both flags": ({"terminated": AT_1, "truncated": AT_1}, [0.5, -2, -13]),
    "truncated": ({"truncated": AT_1}, [2, 4, -13]),
    "terminated, then 1e6": ({"terminated": AT_1, "rewards": [1, 2, 1e6]}, [0.5, -2, 1e6 - 16]),
    "truncated, then 1e6": ({"truncated": AT_1, "rewards": [1, 2, 1e6]}, [2, 4, 1e6 - 16]),
    "lambda 0": ({"gae_lambda": 0}, [1, 8, -13]),
    "gamma 0": ({"gamma": 0}, [-1, -2, -17]),
}


def by_loop(rewards, values, last_values, terminated, truncated, final_values, gamma, gae_lambda):
    advantages = np.zeros(rewards.shape)
    following, future = last_values.astype(float), 0.0
    for t in reversed(range(len(rewards))):
        following = np.where(terminated[t], 0, np.where(truncated[t], final_values[t], following))
        future = np.where(terminated[t] | truncated[t], 0, future)
        future = rewards[t] + gamma * following - values[t] + gamma * gae_lambda * future
        advantages[t], following = future, values[t].astype(float)
    return advantages


def rollout(steps, envs, dtype=np.float32, ending=0.05):
    random = np.random.default_rng([steps, envs])
    rewards, values, final_values = random.normal(size=(3, steps, envs)).astype(dtype)
    terminated, truncated = random.random((2, steps, envs)) < ending
    return {
        "rewards": rewards,
        "values": values,
        "last_values": random.normal(size=envs).astype(dtype),
        "terminated": terminated,
        "truncated": truncated,
        "final_values": final_values,
    }


def gae_on(device, arrays, **settings):
    if device != "cpu":
        arrays = {name: torch.tensor(array, device=device) for name, array in arrays.items()}
    return [to_numpy(result) for result in gae(**arrays, **settings)]


@pytest.mark.parametrize("case", TABLE)
def test_table(any_back_end, case):
    changes, expected = TABLE[case]
    given = {"rewards": [1, 2, 3], "terminated": NO, "truncated": NO, "gamma": 0.5} | changes
    for dtype in (torch.float32, torch.float64):
        values = torch.tensor([2, 4, 20], dtype=dtype, device=any_back_end)
        advantages, returns = gae(
            **{"gae_lambda": 0.5} | given, values=values, last_values=8, final_values=[0, 12, 0]
        )
        assert (advantages.dtype, advantages.device) == (dtype, values.device)
        assert advantages.tolist() == expected
        assert (returns - values).tolist() == expected


def test_one_step_is_the_td_error():
    advantages, returns = gae([0.0], [0.55], 0.75, [False])
    assert (advantages[0], returns[0]) == pytest.approx((0.1925, 0.7425), abs=1e-15)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("ending", "gamma", "gae_lambda"), [(0.05, 0.99, 0.95), (0.001, 1, 1)])
def test_matches_a_float64_loop(any_back_end, dtype, ending, gamma, gae_lambda):
    shapes = [(1, 1), (1, 70), (2, 3), (33, 17), (129, 65), (257, 5), (40, 1031), (2049, 1)]
    for shape in [*shapes, (1500, 3), (513, 33)]:
        arrays = rollout(*shape, dtype, ending)
        expected = by_loop(**arrays, gamma=gamma, gae_lambda=gae_lambda)
        found = gae_on(any_back_end, arrays, gamma=gamma, gae_lambda=gae_lambda)
        assert found[0].dtype == found[1].dtype == dtype
        tolerance = 100 * np.finfo(dtype).eps * max(1, np.abs(expected).max())
        np.testing.assert_allclose(found[0], expected, rtol=0, atol=tolerance)
        np.testing.assert_allclose(found[1], expected + arrays["values"], rtol=0, atol=tolerance)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("flag", ["terminated", "truncated"])
def test_nothing_crosses_an_ending(any_back_end, flag, poison):
    for steps, envs, end in [(3, 1, 1), (2048, 1, 1023), (1000, 3, 77), (20, 130, 9)]:
        arrays = rollout(steps, envs, ending=0)
        arrays[flag][end] = True
        clean = gae_on(any_back_end, arrays)[0]
        arrays["rewards"][end + 1 :] = arrays["values"][end + 1 :] = poison
        arrays["last_values"][:] = arrays["final_values"][~arrays["truncated"]] = poison
        found = gae_on(any_back_end, arrays)[0]
        np.testing.assert_array_equal(found[: end + 1], clean[: end + 1])


@pytest.mark.parametrize("shape", [(128, 4099), (40_000, 2)])
def test_threads_change_no_bit(shape):
    arrays = rollout(*shape)
    alone = gae(**arrays, threads=1)
    for threads in (2, 5):
        np.testing.assert_array_equal(gae(**arrays, threads=threads), alone)


def read_only(array):
    return np.broadcast_to(array, array.shape)


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        read_only,
        torch.tensor,
        pytest.param(lambda a: a.tolist(), id="list"),
        pytest.param(lambda a: a.repeat(2, axis=0)[::2], id="strided"),
        pytest.param(lambda a: a[::-1].copy()[::-1], id="reversed"),
        pytest.param(lambda a: a.astype(a.dtype.newbyteorder()), id="byte-swapped"),
        pytest.param(lambda a: a.astype(np.int32) if a.dtype == bool else a, id="int32 flags"),
        pytest.param(lambda a: a.astype(float), id="float flags"),
        pytest.param(lambda a: torch.tensor(a.T.copy()).t(), id="transposed tensor"),
    ],
)
def test_any_form_of_input_gives_the_same(form):
    arrays = rollout(9, 5, np.float64, ending=0.2)
    found = gae(**{name: form(array) for name, array in arrays.items()})
    np.testing.assert_array_equal([to_numpy(each) for each in found], gae(**arrays))


def test_tensors_come_back_without_a_gradient(device):
    values = torch.ones(4, 2, device=device, requires_grad=True)
    results = gae(np.ones((4, 2)), values, values[0], np.zeros((4, 2), bool))
    assert all(each.device == values.device and not each.requires_grad for each in results)


@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor])
def test_contiguous_input_and_out_are_not_copied(kind):
    arrays = rollout(256, 512)
    expected = gae(**arrays)
    given = {name: kind(array) for name, array in arrays.items()}
    out = tuple(kind(np.empty_like(each)) for each in expected)
    tracemalloc.start()
    results = gae(**given, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < arrays["terminated"].nbytes / 4
    assert results[0] is out[0] and results[1] is out[1]
    np.testing.assert_array_equal([to_numpy(each) for each in out], expected)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty_rollouts(any_back_end, shape):
    assert gae_on(any_back_end, rollout(*shape))[0].shape == shape


def spare(shape=(6, 3), dtype=np.float32):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gamma": 1.5}, "gamma must be between 0 and 1"),
        ({"gae_lambda": np.nan}, "gae_lambda"),
        ({"threads": 0}, "threads"),
        ({"rewards": spare((6, 3, 2))}, r"rewards must have shape \[T, N\]"),
        ({"rewards": [[1], [1, 2]]}, "rewards is not a rectangular"),
        ({"rewards": spare(dtype=complex)}, "rewards must hold real numbers"),
        ({"values": spare((3, 6))}, "values must have shape"),
        ({"last_values": 0.0}, "last_values must have shape"),
        ({"terminated": spare() + 0.5}, "terminated must hold only 0 and 1"),
        ({"final_values": None}, "final_values is needed"),
        ({"truncated": None}, "needs `truncated`"),
        ({"out": spare()}, "pair"),
        ({"out": (spare(), spare((3, 6)))}, "must have shape"),
        ({"out": (spare(), spare(dtype=float))}, "dtype"),
        ({"out": (spare(), spare((3, 6)).T)}, "contiguous"),
        ({"out": (spare(), read_only(spare()))}, "read-only"),
        ({"out": (spare(),) * 2}, "shares memory"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gae(**rollout(6, 3, ending=0.4) | changes)
