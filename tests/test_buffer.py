import itertools
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from pyacrl import RolloutBuffer, gae
from pyacrl.arrays import to_numpy

PLANE, CHOICE = Box(-np.inf, np.inf, (2,)), Discrete(3)


def make(steps, envs, device="cpu", observed=PLANE, acted=CHOICE, **settings):
    return RolloutBuffer(steps, envs, observed, acted, device=device, **{"seed": 0} | settings)


def rollout(steps, envs, seed=0):
    """Random steps whose log_probs number them."""
    random, grid = np.random.default_rng(seed), (steps, envs)
    return {
        "observations": random.normal([1000, -1], [3, 0.1], (*grid, 2)).astype(np.float32),
        "actions": random.integers(3, size=grid),
        "rewards": random.normal(2, 5, grid).astype(np.float32),
        "terminated": random.random(grid) < 0.1,
        "truncated": random.random(grid) < 0.1,
        "values": random.normal(size=grid).astype(np.float32),
        "log_probs": np.arange(steps * envs, dtype=np.float32).reshape(grid),
        "final_values": random.normal(size=grid).astype(np.float32),
    }


def row(data, t):
    return {name: array[t] for name, array in data.items()}


def fill(buffer, data):
    for t in range(buffer.position, buffer.n_steps):
        buffer.add(**row(data, t))
    buffer.compute_advantages(np.ones(buffer.num_envs))
    return buffer


def epoch(buffer, batch_size=None, **options):
    batches = list(buffer.minibatches(batch_size, **options))
    fields = zip(batches[0]._fields, zip(*batches, strict=True), strict=True)
    return {
        name: np.concatenate([to_numpy(part) for part in parts])
        for name, parts in fields
        if parts[0] is not None
    }


def order(buffer, batch_size):
    return epoch(buffer, batch_size)["log_probs"].astype(int).tolist()


def advantages_of(data, reward_scale=1):
    flags = data["terminated"], data["truncated"]
    last = np.ones(data["values"].shape[1])
    return gae(data["rewards"] * reward_scale, data["values"], last, *flags, data["final_values"])


@pytest.mark.parametrize(("steps", "envs", "size"), [(1, 1, 4), (7, 3, 4), (33, 67, 500)])
def test_an_epoch_holds_every_sample_once(any_back_end, steps, envs, size):
    data = rollout(steps, envs)
    buffer = fill(make(steps, envs, any_back_end), data)
    data["advantages"], data["returns"] = advantages_of(data)
    count = steps * envs
    sizes = [len(batch.actions) for batch in buffer.minibatches(size)]
    assert sizes == [size] * (count // size) + [count % size]
    seen = epoch(buffer, size)
    samples = seen["log_probs"].astype(int)
    assert sorted(samples) == list(range(count))
    for name, found in seen.items():
        expected = data[name].reshape(found.shape)[samples]
        np.testing.assert_allclose(found, expected, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "i4", "i8", "f2", "f4", "f8", "?"])
def test_observations_keep_their_dtype(any_back_end, dtype):
    high = 1 if dtype == "?" else 127
    buffer = make(3, 2, any_back_end, Box(0, high, (3, 5), np.dtype(dtype).type))
    observations = np.random.default_rng(0).uniform(0, high + 1, (3, 2, 3, 5)).astype(dtype)
    fill(buffer, rollout(3, 2) | {"observations": observations})
    flat = observations.reshape(6, 3, 5)
    np.testing.assert_array_equal(to_numpy(buffer.encode(flat)), flat.astype(np.float32))
    if any_back_end == "cpu":
        assert buffer.observations.nbytes == observations.nbytes
        np.testing.assert_array_equal(epoch(buffer)["observations"], flat, strict=True)


def test_discrete_observations_are_one_hot_from_their_start(device):
    buffer = make(2, 2, device, Discrete(3, start=-1))
    fill(buffer, rollout(2, 2) | {"observations": [[-1, 1], [0, -1]]})
    found = epoch(buffer, encode=True)["observations"]
    np.testing.assert_array_equal(found, np.eye(3)[[0, 2, 1, 0]])


def test_fields_are_the_storage_itself(device):
    buffer = make(4, 2, device)
    view = buffer.observations
    for seed in range(2):
        data = rollout(4, 2, seed)
        buffer.clear()
        fill(buffer, data)
        np.testing.assert_array_equal(to_numpy(view), data["observations"])
    buffer.advantages[...] = 7
    assert (epoch(buffer, 3)["advantages"] == 7).all()


def test_memory_is_within_a_tenth_of_the_data():
    make(1, 1)  # imports
    data = rollout(128, 512)
    tracemalloc.start()
    buffer = fill(make(128, 512, normalize_observations=True, normalize_rewards=True), data)
    assert sum(len(batch.actions) for batch in buffer.minibatches(256)) == 128 * 512
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    held = sum(array.nbytes for array in [*data.values(), *advantages_of(data)])
    assert held <= buffer.nbytes <= peak <= 1.1 * held


def assert_uniform(counts, cells):
    """Pearson's statistic is within five standard deviations of its mean."""
    assert len(counts) == cells
    found = np.array(list(counts.values()))
    assert ((found - found.mean()) ** 2).sum() / found.mean() < cells + 5 * (2 * cells) ** 0.5


@pytest.mark.parametrize(("count", "orders"), [(2, 2), (3, 6), (4, 24), (5, 120)])
def test_every_order_of_a_tiny_rollout_is_as_likely(count, orders):
    buffer = fill(make(count, 1), rollout(count, 1))
    assert_uniform(Counter(tuple(order(buffer, count - 1)) for _ in range(2000)), orders)


@pytest.mark.parametrize("count", [11, 16, 17, 33])
def test_positions_and_neighbours_are_uniform(count):
    buffer = fill(make(1, count), rollout(1, count))
    orders = [order(buffer, count - 1) for _ in range(1000)]
    assert_uniform(Counter(pair for each in orders for pair in enumerate(each)), count**2)
    neighbours = Counter(pair for each in orders for pair in itertools.pairwise(each))
    assert_uniform(neighbours, count * (count - 1))


def test_the_seed_fixes_shuffles_and_each_rollout_gets_new_ones(any_back_end):
    data = rollout(10, 5)

    def orders(seed):
        buffer = fill(make(10, 5, any_back_end, seed=seed), data)
        first = [order(buffer, 8), order(buffer, 8)]
        buffer.clear()
        return [*first, order(fill(buffer, data), 8)]

    assert orders(0) == orders(0)
    assert len({tuple(each) for seed in (0, 1, None, None) for each in orders(seed)}) == 12


def with_filler_steps(data):
    """As next-step autoreset gives it: the step after each ending is not experience."""
    valid = np.ones_like(data["terminated"])
    for t in range(1, len(valid)):
        valid[t] = ~(data["terminated"][t - 1] | data["truncated"][t - 1])
        data["terminated"][t] &= valid[t]
        data["truncated"][t] &= valid[t]
    data["observations"][~valid], data["rewards"][~valid] = 1e6, 1e6
    return data | {"valid": valid}


def test_steps_that_are_not_valid_are_left_out(any_back_end):
    data = with_filler_steps(rollout(20, 3))
    buffer = fill(make(20, 3, any_back_end), data)
    assert sorted(order(buffer, 7)) == np.flatnonzero(data["valid"]).tolist()
    assert np.abs(epoch(buffer)["advantages"]).max() < 1e3
    buffer.clear()
    assert order(fill(buffer, rollout(20, 3)), None) == list(range(60))
    buffer.clear()
    assert not list(fill(buffer, data | {"valid": np.zeros((20, 3))}).minibatches(4))


def test_a_gap_in_mid_episode_passes_back_only_its_value(any_back_end):
    buffer = make(3, 1, any_back_end, gamma=0.5, gae_lambda=0.5)
    for reward, value, valid in [(1, 2, True), (1e6, 4, False), (3, 20, True)]:
        buffer.add([[0, 0]], [0], [reward], [False], [False], [value], [0], valid=[valid])
    buffer.compute_advantages([8])
    assert epoch(buffer)["advantages"].tolist() == [1 + 0.5 * 4 - 2, 3 + 0.5 * 8 - 20]
    assert epoch(buffer)["returns"].tolist() == [3, 7]


def test_minibatches_do_not_outlast_their_rollout():
    buffer = fill(make(4, 3), rollout(4, 3))
    begun, unread = buffer.minibatches(2), buffer.minibatches(2)
    next(begun)
    buffer.clear()
    with pytest.raises(RuntimeError, match="cleared"):
        next(begun)
    fill(buffer, rollout(4, 3))
    with pytest.raises(RuntimeError, match="cleared"):
        next(unread)


@pytest.mark.parametrize(("steps", "envs"), [(50, 1), (9, 300)])
def test_running_statistics_match_numpy(any_back_end, steps, envs):
    buffer = make(steps, envs, any_back_end, normalize_observations=True, normalize_rewards=True)
    observed, discounted, running = np.zeros((0, 2)), [], np.zeros(envs)
    for seed in range(3):
        data = with_filler_steps(rollout(steps, envs, seed))
        valid = data["valid"]
        fill(buffer, data)
        for t in range(steps):
            running = np.where(valid[t], 0.99 * running + data["rewards"][t], running)
            discounted += list(running[valid[t]])
            running[data["terminated"][t] | data["truncated"][t]] = 0
        assert buffer.reward_scale == pytest.approx(1 / np.std(discounted), rel=1e-4)
        seen = epoch(buffer)
        expected = advantages_of(data, buffer.reward_scale)[0][valid]
        np.testing.assert_allclose(seen["advantages"], expected, atol=1e-4)
        if seed:  # by the statistics of the rollouts before this one
            expected = (data["observations"][valid] - observed.mean(0)) / observed.std(0)
            np.testing.assert_allclose(seen["observations"], expected, atol=1e-4)
        buffer.clear()
        observed = np.concatenate([observed, data["observations"][valid]])
        np.testing.assert_allclose(to_numpy(buffer.observation_mean), observed.mean(0), 1e-9)
        np.testing.assert_allclose(to_numpy(buffer.observation_variance), observed.var(0), 1e-7)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": [0, 0, np.nan]}, "reward of env 2 at step 5"),
        ({"rewards": [0, 1e300, 0]}, "reward of env 1"),
        ({"observations": [[0, 0], [0, np.inf], [0, 0]]}, "observation of env 1"),
        ({"values": [np.nan, 0, 0]}, "value of env 0"),
        ({"log_probs": [np.nan, 0, 0]}, "log_prob of env 0"),
        ({"actions": [0, 3, 0]}, "action of env 1 .* out of range"),
        ({"actions": [0, 0.5, 0]}, "actions must hold whole numbers"),
        ({"observations": np.zeros((2, 3))}, r"observations must have shape \(3, 2\)"),
        ({"terminated": [0, 0, 0], "truncated": [0, 1, 0], "final_values": None}, "final_values"),
        ({"rewards": [np.nan, 0, 0], "valid": [1, 0, 0]}, "reward of env 0"),
    ],
)
def test_a_refused_step_leaves_no_trace(changes, message):
    data = rollout(8, 3)
    buffer, twin = (make(8, 3, normalize_rewards=True) for _ in range(2))
    for t in range(5):
        buffer.add(**row(data, t))
    with pytest.raises(ValueError, match=message):
        buffer.add(**row(data, 5) | changes)
    np.testing.assert_equal(epoch(fill(buffer, data), 5), epoch(fill(twin, data), 5))


def test_calls_out_of_order_and_a_bad_last_value(device):
    data = rollout(2, 3)
    buffer, twin = (make(2, 3, device, normalize_rewards=True) for _ in range(2))
    buffer.add(**row(data, 0))
    with pytest.raises(RuntimeError, match="1 of 2 steps"):
        buffer.compute_advantages(np.ones(3))
    with pytest.raises(RuntimeError, match="compute_advantages"):
        buffer.minibatches()
    buffer.add(**row(data, 1))
    with pytest.raises(RuntimeError, match="clear"):
        buffer.add(**row(data, 1))
    with pytest.raises(ValueError, match="value of env 1"):
        buffer.compute_advantages([1, np.nan, 1])
    np.testing.assert_equal(epoch(fill(buffer, data)), epoch(fill(twin, data)))
    with pytest.raises(RuntimeError, match="advantages already"):
        buffer.compute_advantages(np.ones(3))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"envs": 0}, ValueError, "num_envs"),
        ({"steps": 2.5}, TypeError, "n_steps"),
        ({"gamma": 1.5}, ValueError, "gamma"),
        ({"steps": 10**7, "envs": 10**7}, MemoryError, "GiB"),
        ({"observed": Dict(a=PLANE)}, TypeError, "flatten their space"),
        ({"device": "gpu"}, ValueError, "unknown device"),
    ],
)
def test_bad_construction(changes, error, message):
    with pytest.raises(error, match=message):
        make(**{"steps": 2, "envs": 2} | changes)
